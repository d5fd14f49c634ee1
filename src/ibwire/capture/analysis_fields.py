"""The `rdma.*`, `io.*` and `finding.*` fields. `analysis.annotations` computes them, in a pass over the capture."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, get_args

from ibwire.codec import registry
from ibwire.codec.fields import AnalysisField
from ibwire.codec.forms import Form, Level, Seconds, Text, Unsigned
from ibwire.errors import UnknownNameError
from ibwire.findings import Severity


class Analysis:
    """Gives the analysis fields of frames, by their file and their numbers in it. This base class has none."""

    # False once the files are known to have neither storage nor RoCE on another port, so that no pass looks again.
    needs_recognition = True

    def find_last_frame(self, source: Any) -> int | None:
        """Return how many frames of an `InputFile` were analysed, if it has grown since."""
        return None

    def list_values(self, name: str, file: str | None, number: int) -> list[Any]:
        """Return a field's occurrences in one frame."""
        raise _make_error(name)

    def list_columns(self, name: str, file: str | None, numbers: Any) -> list[Any]:
        """Return a `Column` for each of a field's occurrences, given an array of ascending frame numbers."""
        raise _make_error(name)


NO_ANALYSIS = Analysis()


def _make_error(name: str) -> UnknownNameError:
    return UnknownNameError(f"{name} needs a second pass: read a file by its path, or name the field in the filter")


def select_analysis_fields(names: Iterable[str]) -> set[str]:
    """Return those of some registered names that are analysis fields."""
    return {entry.name for name in names for entry in registry.lookup(name) if isinstance(entry, AnalysisField)}


def list_analysis_fields() -> list[str]:
    return [name for name, entry in registry.GENERATED_FIELDS.items() if isinstance(entry, AnalysisField)]


def _list_codes() -> Iterable[str]:
    from ibwire.findings.catalogue import list_entries

    return list_entries()


def _declare(
    name: str, form: Form, doc: str, choices: Callable[[], Iterable[str]] | None = None, alias: str = ""
) -> None:
    def read(frame: Any) -> Any:
        return frame._analysis.list_values(name, frame._file, frame.number)

    registry.register_field(AnalysisField(form, doc, name=name, read=read, choices=choices, wireshark=alias))


_FLAG, _FRAME, _SEVERITY = Unsigned(1), Unsigned(64), Level(order=get_args(Severity)[::-1])
_declare("rdma.connection", Unsigned(32), "Its connection, as `analyze` numbers them")
_declare("rdma.message", Unsigned(64), "The message that it carries, repeats or answers, as `messages` numbers them")
_declare("rdma.retransmission", _FLAG, "A request that was sent again")
_declare("rdma.repeated_response", _FLAG, "A READ's response that was sent again")
_declare("rdma.out_of_order", _FLAG, "It was overtaken by a later packet")
_declare("rdma.duplicate", _FLAG, "The capture has this same sending twice")
_declare("rdma.gap", _FLAG, "The PSN before it had not been seen when it came")
_declare("rdma.repeat_of", _FRAME, "Of a resend or a duplicate: the earlier frame with its PSN")
_declare("rdma.response_to", _FRAME, "Of a response: the request that it answers")
_declare("rdma.acked_in", _FRAME, "Of a request: the response that first acknowledged it")
_declare("rdma.ack_rtt", Seconds(), "Of a request that asks for an answer and was sent once: the time to that answer")
_declare("io.number", Unsigned(64), "The I/O whose command, transfer or completion it is, as `io` numbers them")
_declare("io.latency", Seconds(), "Of a completion: the time since its command")
_declare("nvme.cmd_latency", Seconds(), "Of an NVMe completion: the time since its command, in milliseconds")
_declare("rpc.time", Seconds(), "Of an RPC reply: the time since its call")
_declare("finding.code", Text(), "Each finding that the frame is evidence of", _list_codes, "_ws.expert")
_declare("finding.severity", _SEVERITY, "Its severity: info < warning < error", lambda: _SEVERITY.order)
_declare("finding.connection", Unsigned(32), "The connection that has it")
_declare("finding.first_frame", _FRAME, "Its first frame, counted through all files. It tells two of one code apart")
