"""`dissect -T json` and `-T ek`: fields under Wireshark's names, in the layouts of tshark."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.frames import Frame
from ibwire.codec import registry
from ibwire.codec.fields import NamedValue
from ibwire.codec.forms import Octets

_FRAME_FIELDS = "time time_epoch time_delta time_relative number len cap_len protocols comment"
_EPOCH = datetime.fromtimestamp(0, UTC)

# The keys that lead to a field, and its value as text.
_Item = tuple[tuple[str, ...], NamedValue, str]


def _format_value(entry: NamedValue, value: Any, name: str) -> str:
    text = entry.text(value, name)
    is_bytes = isinstance(entry.form, Octets) or entry.aliases.get(name, "d").lstrip("0123456789") == "x"
    return bytes.fromhex(text).hex(":") if is_bytes else text


def _list_trees(name: str) -> list[str]:
    """Return the keys under which tshark has a field: `ip.flags.df` is in `ip`, and there in `ip.flags_tree`."""
    parts = name.split(".")
    return [parts[0], *(".".join(parts[:count]) + "_tree" for count in range(2, len(parts)))]


def _list_items(frame: Frame, *, with_analysis: bool) -> Iterator[_Item]:
    """Yield every field of a frame: under each of its Wireshark names, or else under its own."""

    def look_up(*names: str) -> Iterator[_Item]:
        for name in names:
            entry = registry.lookup(name)[0]
            assert isinstance(entry, NamedValue)
            yield from (
                ((name.partition(".")[0], name), entry, _format_value(entry, each, name)) for each in frame.all(name)
            )

    yield from look_up(*(f"frame.{name}" for name in _FRAME_FIELDS.split()))
    for header in frame.packet.headers:
        entries = [*header._spec.fields.values(), *header._spec.views.values()]
        first = next((alias for each in entries for alias in each.aliases), header._spec.name)
        for entry in entries:
            if (value := getattr(header, entry.attribute)) not in (None, b""):
                for name in entry.aliases or [entry.name]:
                    trees = _list_trees(name if entry.aliases else first)
                    yield (*trees[: None if entry.aliases else 2], name), entry, _format_value(entry, value, name)
    for crc in frame.packet._stack.crcs:
        yield from look_up(*registry.CRCS[crc].wireshark.split(), f"{crc}.status")
    yield from look_up("data.data", "data.len", *list_analysis_fields() * with_analysis)


def _list_chosen(frame: Frame, names: Sequence[str]) -> dict[str, list[str]]:
    def list_texts(name: str) -> list[str]:
        entry = registry.lookup(name)[0]
        return [entry.text(each, name) if isinstance(entry, NamedValue) else name for each in frame.all(name)]

    return {name: texts for name in names if (texts := list_texts(name))}


def _put(tree: dict[str, Any], keys: Sequence[str], value: object) -> None:
    """Set a value in nested dicts. The values of a key that repeats become a list."""
    for key in keys[:-1]:
        tree = tree.setdefault(key, {})
    known = tree.get(keys[-1])
    tree[keys[-1]] = value if known is None else [*known, value] if isinstance(known, list) else [known, value]


def _name_index(frame: Frame) -> str:
    return f"packets-{_EPOCH + timedelta(seconds=(frame.time_ns or 0) // 10**9):%Y-%m-%d}"


def format_json_packet(frame: Frame, names: Sequence[str], *, with_analysis: bool) -> str:
    """Return one item of the list that `-T json` prints: the named fields, or all."""
    layers: dict[str, Any] = _list_chosen(frame, names)
    for keys, _, text in () if names else _list_items(frame, with_analysis=with_analysis):
        _put(layers, keys, text)
    packet = {"_index": _name_index(frame), "_type": "doc", "_score": None, "_source": {"layers": layers}}
    return textwrap.indent(json.dumps(packet, indent=2), "  ")


def format_ek_lines(frame: Frame, names: Sequence[str], *, with_analysis: bool) -> str:
    """Return a frame's two lines for Elasticsearch's bulk API."""
    layers: dict[str, Any] = {name.replace(".", "_"): texts for name, texts in _list_chosen(frame, names).items()}
    for (layer, *_, name), entry, text in () if names else _list_items(frame, with_analysis=with_analysis):
        value: object = text == "1" if entry.form.bits == 1 else text
        if name == "frame.time":
            seconds, ns = divmod(frame.time_ns or 0, 10**9)
            value = f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}.{ns:09}Z"
        _put(layers, (layer, f"{layer}.{name}".replace(".", "_")), value)
    lines = (
        {"index": {"_index": _name_index(frame), "_type": "doc"}},
        {"timestamp": str((frame.time_ns or 0) // 10**6), "layers": layers},
    )
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines)
