"""The columns and the bits of the rows that the tracker puts out."""

# A message's `number` is the frame of its lowest PSN. `related` is the frame that a packet repeats or answers.
ANNOTATION = ("frame", "time", "flow", "psn", "label", "size", "message", "related", "acked_in", "ack_rtt")
# A request or a response that was sent again, and the first frame of its round.
RESEND = ("frame", "round")
MESSAGE = (
    "flow", "number", "opcode", "psn", "packets", "seen", "length", "bytes", "first_frame", "last_frame", "start",
    "latency", "status", "va", "r_key", "immediate",
)  # fmt: skip
# Some packets of one message, in a row. `done` is when their own ACK came, or else `end`; `messages` is 1 if they end
# the message. `active_bytes` and `active_ns` add up each packet's payload and the time since the one before, if that
# was of the same message or was still outstanding.
BURST = (
    "flow", "frame", "start", "end", "done", "flags", "bytes", "packets", "marked", "messages", "active_bytes",
    "active_ns",
)  # fmt: skip


class Label:
    """The bits of a packet's `label`."""

    RESENT, OVERTAKEN, COPY = 1, 2, 4
    # The PSN before it had not been seen when it came. It fills such a gap.
    AFTER_GAP, LATE = 8, 16
    # It is a response, other than a NAK. It is a NAK. It is a CNP.
    ANSWER, NAK, CNP = 32, 64, 128
    # It has a congestion mark. It asks for an answer, and the capture has none. It breaks a rule of the transport.
    MARKED, UNANSWERED, BROKEN = 256, 512, 1024


class Detail:
    """Which packets get an annotation.

    `TIMED` is the CNPs, and the requests whose round trip is known. `LABELLED` is those with any label but `ANSWER`.
    """

    NONE, TIMED, LABELLED, ALL = range(4)


class Burst:
    """The bits of a burst's `flags`."""

    # It begins its message. That is a READ, so its payload comes from the partner; or ends with immediate data.
    STARTS, IS_READ, HAS_IMMEDIATE = 1, 2, 4
    # The capture has responses to its flow, and none to it. Some of it was sent again, or is missing.
    IS_UNANSWERED, IS_RESENT, HAS_GAP = 8, 16, 32


class Status:
    """The bits of a message's `status`."""

    HAS_START, HAS_END, HAS_GAP = 1, 2, 4
    # The capture has responses to its flow, and none is past it. One completed it. One refused it.
    AWAITS_ANSWER, IS_ANSWERED, IS_REFUSED = 8, 16, 32
    # It is longer than its RETH says. It is a READ that shows only by its response.
    OVERRUNS, LACKS_REQUEST = 64, 128
    # Its first frame is cut before the end of its extension headers. The capture has no response to its flow.
    LACKS_EXTENSION, IS_ONE_WAY = 256, 512
