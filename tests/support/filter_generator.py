"""Random filters for the capture that `filter_table` writes."""

from random import Random

_RELATIONS = ["==", "!=", "===", "!==", "<", "<=", ">", ">="]
_NUMBERS = "frame.len frame.cap_len frame.number ip.len ip.len#1 udp.length udp.port ip.ttl len(frame)"
_NUMBERS += " count(ip.addr) max(udp.length,ip.len)"
# These are no divisors, since tshark lets `!=` hold after a division by zero.
_SOMETIMES_ZERO = "infiniband.bth.destqp infiniband.bth.opcode ip.id"
# Each with the number of its bytes that tshark can slice.
_BYTES = {"frame": 42, "eth": 14, "ip": 20, "udp": 8, "infiniband.bth": 12, "eth.addr": 6, "ip.src": 4, "ip.dst#2": 4}
_COMMON_BYTES = ["00", "00", "00", "01", "02", "08", "0a", "11", "40", "45", "c0", "fe"]
_WIDE_NUMBERS = "reth.va frame.time_ns bth.psn bth.pad_count udp.port pfc.quanta len(data) min(reth.va,frame.time_ns)"
_EDGES = [0, 1, -1, 2, -7, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2**64]


def make_filter(draw: Random, depth=2):
    """Return a filter that tshark 4.0 accepts, and in which no arithmetic leaves its 32 unsigned bits."""
    if depth and draw.random() < 0.4:
        join = draw.choice(["and", "or", "and not"])
        return f"({make_filter(draw, depth - 1)}) {join} ({make_filter(draw, depth - 1)})"
    return draw.choice([_make_number_test, _make_bytes_test])(draw)


def _make_number_test(draw):
    def make_field():
        return draw.choice(_NUMBERS.split())

    text = draw.choice(f"{_NUMBERS} {_SOMETIMES_ZERO}".split())
    for _ in range(draw.randrange(1, 4)):
        operator = draw.choice("+*/%&")
        operand = draw.randrange(1, 9) if operator == "*" or draw.random() < 0.7 else make_field()
        text = f"{{{text}}} {operator} {operand}" if draw.random() < 0.5 else f"{text} {operator} {operand}"
    return f"{text} {draw.choice(_RELATIONS)} {draw.choice([make_field(), draw.randrange(8), draw.randrange(200)])}"


def _make_bytes_test(draw):
    name, size = draw.choice(list(_BYTES.items()))
    length = draw.randrange(1, 4)
    at = draw.randrange(size - length + 1)
    forms = [
        f"{at}:{length}",
        f"{at}-{at + length - 1}" if length > 1 else at,
        f"{at - size}:{length}",
        f":{length}",
        f"-{length}:",
    ]
    forms.append(",".join(str(draw.randrange(size)) for _ in range(length)))
    part = f"{name}[{draw.choice(forms)}]"
    value, mask = (":".join(draw.choices(_COMMON_BYTES, k=length)) for _ in range(2))
    byte = draw.choice(_COMMON_BYTES)
    return draw.choice(
        [
            f"{part} {draw.choice(_RELATIONS)} {value}",
            f"{part} & {mask} {draw.choice(_RELATIONS)} {value}",
            f"{part} & {mask}",
            f"{part} contains {byte}",
            f'{part} matches "^\\\\x{byte}"',
        ]
    )


def make_wide_number(draw: Random, depth=3):
    """Return arithmetic around the edges of 64 bits, which tshark cannot do."""
    if not depth:
        return draw.choice(_WIDE_NUMBERS.split())
    left, operator = make_wide_number(draw, draw.randrange(depth)), draw.choice("+-*/%&")
    right = draw.choice([make_wide_number(draw, draw.randrange(depth)), f"{{{draw.choice(_EDGES)} + 0 * frame.len}}"])
    if operator != "&" and draw.random() < 0.4:
        right = draw.choice(_EDGES[1:])
    return draw.choice(["{{{}}}", "abs({})", "-{{{}}}", "max({}, -1)"]).format(f"{left} {operator} {right}")
