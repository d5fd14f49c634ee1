"""The differences between two captures, as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from ibwire.analysis.diff.comparison import Comparison, Difference, Kind
from ibwire.analysis.diff.coverage import INTERRUPTED, Unexamined
from ibwire.analysis.diff.fields import Change
from ibwire.cli.render.as_json import SCHEMA
from ibwire.cli.render.style import Style, printable
from ibwire.cli.render.summary import describe, outline
from ibwire.codec import registry
from ibwire.codec.crcs import Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Entry
from ibwire.codec.packet import Header
from ibwire.units import counted

_LINES_SHOWN = 60
_BYTES_SHOWN = 16
_STRETCHES_SHOWN = 3
# Differing bytes with no more than this between them are one stretch.
_NEAR = 4

_WORDS: dict[Kind, str] = {"changed": "changed", "moved": "moved", "only_a": "only in A", "only_b": "only in B"}
_ROLES: dict[Kind, str] = {"changed": "warning", "moved": "info", "only_a": "error", "only_b": "good"}


def diff_text(
    names: tuple[str, str], comparison: Comparison, unexamined: Sequence[Unexamined], style: Style, *, show_all: bool
) -> Iterator[str]:
    """Yield the lines of the report."""
    yield _first_line(comparison, unexamined, style)
    if INTERRUPTED in unexamined:
        return
    for letter, name, frames in zip("AB", names, comparison.frames, strict=True):
        yield f"  {letter}  {printable(name)}, {counted(frames, 'frame')}"
    if not comparison.counts:
        return
    yield ""
    width, printed = max(len(str(frames)) for frames in comparison.frames), 0
    for shown, difference in enumerate(comparison):
        if printed >= _LINES_SHOWN and not show_all:
            yield f"… and {comparison.counts.total() - shown:,} more, which -V shows"
            yield from _by_field(comparison, style)
            return
        lines = [_heading(difference, width, style)]
        lines += [f"    {line}" for change in difference.changes for line in _change_lines(change, style, show_all)]
        printed += len(lines)
        yield from lines


def _first_line(comparison: Comparison, unexamined: Sequence[Unexamined], style: Style) -> str:
    causes = "; ".join(each.message for each in unexamined)
    if not any(comparison.frames):
        return f"{style.paint('warning', 'Nothing was compared')}: {causes}"
    if comparison.counts:
        counts = [f"{count:,} {word}" for kind, word in _WORDS.items() if (count := comparison.counts[kind])]
        same = f"{comparison.same:,} alike as far as read; {causes}" if causes else f"{comparison.same:,} the same"
        return f"{style.paint('error', 'The captures differ')}: {', '.join([*counts, same])}"
    if causes:
        return f"{style.paint('warning', 'Compared only in part')}: {causes}; {comparison.same:,} alike as far as read"
    return f"{style.paint('good', 'No differences')}: {comparison.same:,} the same"


def _by_field(comparison: Comparison, style: Style) -> Iterator[str]:
    if comparison.fields:
        yield ""
        yield style.paint("title", "By field, in all")
    for name, count in comparison.fields.most_common():
        yield f"    {name:<24} {counted(count, 'packet')}"


def _heading(difference: Difference, width: int, style: Style) -> str:
    kind, a, b, _ = difference
    numbers = [f"{letter} {side.number}" if side else "" for letter, side in (("A", a), ("B", b))]
    word = style.paint(_ROLES[kind], f"{_WORDS[kind]:<9}")
    return f"{word}  {numbers[0]:<{width + 2}}  {numbers[1]:<{width + 2}}  {_summary(difference.packet, style)}"


def _summary(packet: DecodedPacket, style: Style) -> str:
    # An opcode speaks for itself, but two ports do not say that they are TCP's.
    return f"{'' if packet.bth else outline(packet._stack).protocol} {describe(packet, style)}".lstrip()


def _change_lines(change: Change, style: Style, show_all: bool) -> Iterator[str]:
    name, depth, a, b, per_run, expected = change
    label = f"{name}{' (outer)' * (depth == 1)}{f' (outer {depth})' * (depth > 1)}".ljust(24)
    if isinstance(a or b, Header):
        yield f"{label} only in {'A' if a else 'B'}"
    elif isinstance(a, Verdict):
        digits = 2 * registry.CRCS[name].size if name in registry.CRCS else 4
        yield f"{label} {_verdict(a, digits, style)} → {_verdict(b, digits, style)}"
    elif name == "payload.data":
        stretches = list(_stretches(a, b))
        shown = stretches if show_all else stretches[:_STRETCHES_SHOWN]
        for start, stop in shown:
            yield f"{label} [{start}:{stop}] {_hex(a[start:stop], show_all)} → {_hex(b[start:stop], show_all)}"
            label = " " * len(label)
        if rest := stretches[len(shown) :]:
            yield f"{label} and {counted(len(rest), 'more stretch', 'more stretches')} in [{rest[0][0]}:{rest[-1][1]}]"
    else:
        note = f", expected {'another value' if expected is None else _value(name, expected, show_all)}" * per_run
        yield f"{label} {_value(name, a, show_all)} → {_value(name, b, show_all)}{note}"


def _stretches(a: bytes, b: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each range in which the bytes that both have differ."""
    start = stop = 0
    for at, (one, other) in enumerate(zip(a, b, strict=False)):
        if one != other:
            if stop and at - stop > _NEAR:
                yield start, stop
                stop = 0
            start, stop = start if stop else at, at + 1
    if stop:
        yield start, stop


def _hex(data: bytes, show_all: bool) -> str:
    return data.hex() if show_all or len(data) <= _BYTES_SHOWN else f"{data[:_BYTES_SHOWN].hex()}…"


def _verdict(verdict: Verdict, digits: int, style: Style) -> str:
    status = style.status(verdict.status, verdict.status)
    if verdict.status == "good" or verdict.value is None:
        return status
    wanted = "" if verdict.expected is None else f", should be 0x{verdict.expected:0{digits}x}"
    return f"{status} (0x{verdict.value:0{digits}x}{wanted})"


def _value(name: str, value: Any, show_all: bool) -> str:
    if value in (None, b""):
        return "none"
    if isinstance(value, bytes):
        return _hex(value, show_all)
    meaning = _meaning(name, value)
    return printable(_entry(name).text(value) + (f" ({meaning})" if meaning else ""))


def _entry(name: str) -> Entry:
    group, _, attribute = name.partition(".")
    return registry.FACTS.get(name) or registry.SPECS[group].fields[attribute]


def _meaning(name: str, value: Any) -> str:
    return "" if value is None or isinstance(value, Header | Verdict) else _entry(name).explain(value)


def diff_json(comparison: Comparison, unexamined: Sequence[Unexamined]) -> Iterator[str]:
    """Yield the lines of one object. Each difference has its own, so that they need not all be held at once."""
    head = {
        "schema": SCHEMA,
        "frames": dict(zip("ab", comparison.frames, strict=True)),
        "complete": not unexamined,
        "unexamined": [each._asdict() for each in unexamined],
        "same": comparison.same,
        **{kind: comparison.counts[kind] for kind in get_args(Kind)},
        "fields": dict(comparison.fields.most_common()),
    }
    line, comma = json.dumps(head).removesuffix("}") + ', "differences": [', ""
    for difference in comparison:
        yield line + comma
        line, comma = json.dumps(_difference_json(difference)), ","
    yield line + "]}"


def _difference_json(difference: Difference) -> dict[str, Any]:
    kind, a, b, changes = difference
    return {
        "kind": kind,
        "a": a and a.number,
        "b": b and b.number,
        "summary": _summary(difference.packet, Style()),
        "changes": [_change_json(change) for change in changes],
    }


def _change_json(change: Change) -> dict[str, Any]:
    name, depth, a, b, per_run, expected = change
    result: dict[str, Any] = {"field": name, "depth": depth}
    if name == "payload.data":
        stretches = [{"offset": i, "a": a[i:j].hex(), "b": b[i:j].hex()} for i, j in _stretches(a, b)]
        return result | {"stretches": stretches}
    if per_run:
        result["expected"] = _plain(expected)
    meanings = {"a_meaning": _meaning(name, a), "b_meaning": _meaning(name, b)}
    return result | {"a": _plain(a), "b": _plain(b)} | {key: text for key, text in meanings.items() if text}


def _plain(value: Any) -> Any:
    match value:
        case Header():
            return {name: _plain(each) for name, each in value.as_dict().items()}
        case Verdict():
            return {"status": value.status, **value._asdict()}
        case bytes():
            return value.hex()
    return value
