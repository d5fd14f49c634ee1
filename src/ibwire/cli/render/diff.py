"""The differences between two captures, as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from ibwire.analysis.diff.changes import Change
from ibwire.analysis.diff.comparison import Comparison, Difference, DifferenceKind
from ibwire.analysis.diff.unexamined import INTERRUPTED, Unexamined
from ibwire.capture.summary import plan_summary, summarize_packet
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.codec import registry
from ibwire.codec.checksums import Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import NamedValue
from ibwire.codec.packet import Header
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted

_MAX_LINES = 60
_MAX_BYTES = 16
_MAX_RANGES = 3
# Differing bytes with at most this many equal bytes between them form one range.
_MAX_RANGE_GAP = 4

_LABELS: dict[DifferenceKind, str] = {
    "changed": "changed",
    "moved": "moved",
    "only_a": "only in A",
    "only_b": "only in B",
}
_ROLES: dict[DifferenceKind, str] = {"changed": "warning", "moved": "info", "only_a": "error", "only_b": "good"}


def format_diff(
    names: tuple[str, str], comparison: Comparison, unexamined: Sequence[Unexamined], style: Style, *, show_all: bool
) -> Iterator[str]:
    """Yield the lines of the report of `diff`."""
    yield _format_headline(comparison, unexamined, style)
    if INTERRUPTED in unexamined:
        return
    for letter, name, frames in zip("AB", names, comparison.frames, strict=True):
        yield f"  {letter}  {escape_unprintable(name)}, {counted(frames, 'frame')}"
    if not comparison.counts:
        return
    yield ""
    width, printed = max(len(str(frames)) for frames in comparison.frames), 0
    for shown, difference in enumerate(comparison):
        if printed >= _MAX_LINES and not show_all:
            yield f"… and {comparison.counts.total() - shown:,} more, which -V shows"
            yield from _format_field_totals(comparison, style)
            return
        lines = [_format_heading(difference, width, style)]
        lines += [f"    {line}" for change in difference.changes for line in _format_change(change, style, show_all)]
        printed += len(lines)
        yield from lines


def _format_headline(comparison: Comparison, unexamined: Sequence[Unexamined], style: Style) -> str:
    causes = "; ".join(each.message for each in unexamined)
    if not any(comparison.frames):
        return f"{style.paint('warning', 'Nothing was compared')}: {causes}"
    if comparison.counts:
        counts = [f"{count:,} {word}" for kind, word in _LABELS.items() if (count := comparison.counts[kind])]
        same = f"{comparison.same:,} alike as far as read; {causes}" if causes else f"{comparison.same:,} the same"
        return f"{style.paint('error', 'The captures differ')}: {', '.join([*counts, same])}"
    if causes:
        return f"{style.paint('warning', 'Compared only in part')}: {causes}; {comparison.same:,} alike as far as read"
    return f"{style.paint('good', 'No differences')}: {comparison.same:,} the same"


def _format_field_totals(comparison: Comparison, style: Style) -> Iterator[str]:
    """Yield, for each field, the number of packets in which it differs."""
    if comparison.fields:
        yield ""
        yield style.paint("title", "By field, in all")
    for name, count in comparison.fields.most_common():
        yield f"    {name:<24} {counted(count, 'packet')}"


def _format_heading(difference: Difference, width: int, style: Style) -> str:
    """Return the line that opens a difference: its kind, its frame numbers and the packet's summary."""
    kind, a, b, _ = difference
    numbers = [f"{letter} {side.number}" if side else "" for letter, side in (("A", a), ("B", b))]
    word = style.paint(_ROLES[kind], f"{_LABELS[kind]:<9}")
    return f"{word}  {numbers[0]:<{width + 2}}  {numbers[1]:<{width + 2}}  {_summarize(difference.packet, style)}"


def _summarize(packet: DecodedPacket, style: Style) -> str:
    # Name the protocol unless a BTH opcode does: two port numbers alone do not say TCP.
    return f"{'' if packet.bth else plan_summary(packet._stack).protocol} {summarize_packet(packet, style)}".lstrip()


def _format_change(change: Change, style: Style, show_all: bool) -> Iterator[str]:
    """Yield the lines for one field, header, checksum or payload that differs."""
    name, depth, a, b, per_run, expected = change
    label = f"{name}{' (outer)' * (depth == 1)}{f' (outer {depth})' * (depth > 1)}".ljust(24)
    if isinstance(a or b, Header):
        yield f"{label} only in {'A' if a else 'B'}"
    elif isinstance(a, Verdict):
        digits = 2 * registry.CRCS[name].size if name in registry.CRCS else 4
        yield f"{label} {_format_verdict(a, digits, style)} → {_format_verdict(b, digits, style)}"
    elif name == "payload.data":
        ranges = list(_find_differing_ranges(a, b))
        shown = ranges if show_all else ranges[:_MAX_RANGES]
        for start, stop in shown:
            before, after = (_format_bytes(side[start:stop], show_all) for side in (a, b))
            yield f"{label} [{start}:{stop}] {before} → {after}"
            label = " " * len(label)
        if rest := ranges[len(shown) :]:
            yield f"{label} and {counted(len(rest), 'more stretch', 'more stretches')} in [{rest[0][0]}:{rest[-1][1]}]"
    else:
        note = (
            f", expected {'another value' if expected is None else _format_value(name, expected, show_all)}" * per_run
        )
        yield f"{label} {_format_value(name, a, show_all)} → {_format_value(name, b, show_all)}{note}"


def _find_differing_ranges(a: bytes, b: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and stop offset of each range of bytes that differs, up to the shorter length."""
    start = stop = 0
    for at, (one, other) in enumerate(zip(a, b, strict=False)):
        if one != other:
            if stop and at - stop > _MAX_RANGE_GAP:
                yield start, stop
                stop = 0
            start, stop = start if stop else at, at + 1
    if stop:
        yield start, stop


def _format_bytes(data: bytes, show_all: bool) -> str:
    return data.hex() if show_all or len(data) <= _MAX_BYTES else f"{data[:_MAX_BYTES].hex()}…"


def _format_verdict(verdict: Verdict, digits: int, style: Style) -> str:
    status = style.paint_status(verdict.status, verdict.status)
    if verdict.status == "good" or verdict.value is None:
        return status
    expected = "" if verdict.expected is None else f", should be 0x{verdict.expected:0{digits}x}"
    return f"{status} (0x{verdict.value:0{digits}x}{expected})"


def _format_value(name: str, value: Any, show_all: bool) -> str:
    if value in (None, b""):
        return "none"
    if isinstance(value, bytes):
        return _format_bytes(value, show_all)
    meaning = _explain_value(name, value)
    return escape_unprintable(_get_entry(name).text(value) + (f" ({meaning})" if meaning else ""))


def _get_entry(name: str) -> NamedValue:
    group, _, attribute = name.partition(".")
    return registry.GENERATED_FIELDS.get(name) or registry.SPECS[group].fields[attribute]


def _explain_value(name: str, value: Any) -> str:
    """Return the meaning of a field's value, such as an opcode's name, or ""."""
    return "" if value is None or isinstance(value, Header | Verdict) else _get_entry(name).explain(value)


def format_diff_json(comparison: Comparison, unexamined: Sequence[Unexamined]) -> Iterator[str]:
    """Yield the report as the lines of one JSON object, a difference a line so that memory stays small."""
    head = {
        "schema": SCHEMA_VERSION,
        "frames": dict(zip("ab", comparison.frames, strict=True)),
        "complete": not unexamined,
        "unexamined": [each._asdict() for each in unexamined],
        "same": comparison.same,
        **{kind: comparison.counts[kind] for kind in get_args(DifferenceKind)},
        "fields": dict(comparison.fields.most_common()),
    }
    line, comma = json.dumps(head).removesuffix("}") + ', "differences": [', ""
    for difference in comparison:
        yield line + comma
        line, comma = json.dumps(_difference_to_json(difference)), ","
    yield line + "]}"


def _difference_to_json(difference: Difference) -> dict[str, Any]:
    kind, a, b, changes = difference
    return {
        "kind": kind,
        "a": a and a.number,
        "b": b and b.number,
        "summary": _summarize(difference.packet, Style()),
        "changes": [_change_to_json(change) for change in changes],
    }


def _change_to_json(change: Change) -> dict[str, Any]:
    name, depth, a, b, per_run, expected = change
    result: dict[str, Any] = {"field": name, "depth": depth}
    if name == "payload.data":
        ranges = [{"offset": i, "a": a[i:j].hex(), "b": b[i:j].hex()} for i, j in _find_differing_ranges(a, b)]
        return result | {"stretches": ranges}
    if per_run:
        result["expected"] = _value_to_json(expected)
    meanings = {"a_meaning": _explain_value(name, a), "b_meaning": _explain_value(name, b)}
    return (
        result
        | {"a": _value_to_json(a), "b": _value_to_json(b)}
        | {key: text for key, text in meanings.items() if text}
    )


def _value_to_json(value: Any) -> Any:
    match value:
        case Header():
            return {name: _value_to_json(each) for name, each in value.as_dict().items()}
        case Verdict():
            return {"status": value.status, **value._asdict()}
        case bytes():
            return value.hex()
    return value
