"""Turns a declaration into Python: a constructor, an unpacker and a packer at `struct` speed.

Each is generated when it is first needed, so that importing a hundred headers costs nothing.
"""

import linecache
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ibwire.codec.fields import Field
from ibwire.codec.forms import Characters, Unsigned
from ibwire.codec.spec import Spec

_INTEGER_CODES = {8: "Q", 4: "I", 2: "H", 1: "B"}


def define(title: str, lines: Sequence[str], **namespace: Any) -> Any:
    """The function that `lines` define. Tracebacks and debuggers can show its source."""
    filename, source = f"<ibwire {title}>", "\n".join(lines) + "\n"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    made: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), namespace, made)
    (function,) = made.values()
    return function


class Word(NamedTuple):
    """One item of a `struct` format. `offset` and `bits` place it in the header."""

    code: str
    offset: int
    bits: int


def words(spec: Spec) -> Iterator[Word]:
    """Cover the fixed part with as few items as there are runs of fields between byte boundaries."""
    start = end = 0
    for member in spec.fixed:
        end += member.form.bits or 0
        if not isinstance(member.form, Unsigned):
            yield Word(f"{(end - start) // 8}s", start, end - start)
            start = end
        while end % 8 == 0 and start < end:
            size = next(size for size in _INTEGER_CODES if 8 * size <= end - start)
            yield Word(_INTEGER_CODES[size], start, 8 * size)
            start += 8 * size


def _moved(source: str, source_place: tuple[int, int], target_place: tuple[int, int]) -> str:
    """An expression for the bits that two (offset, width) places share, as they lie in the target."""
    (source_start, source_bits), (target_start, target_bits) = source_place, target_place
    source_end, target_end = source_start + source_bits, target_start + target_bits
    start, end = max(source_start, target_start), min(source_end, target_end)
    if start >= end:
        return ""
    if source_end > end:
        source = f"{source} >> {source_end - end}"
    if start > source_start:
        source = f"({source} & {(1 << end - start) - 1:#x})"
    return f"{source} << {target_end - end}" if target_end > end else source


def _gathered(sources: dict[str, tuple[int, int]], target: tuple[int, int]) -> str:
    return " | ".join(filter(None, (_moved(name, place, target) for name, place in sources.items())))


def _place(member: Field) -> tuple[int, int]:
    return member.offset or 0, member.form.bits or 0


def packing(spec: Spec, prefix: str) -> tuple[str, list[str]]:
    """The `struct` codes of the fixed part, and its arguments from variables named `prefix` + field."""
    sources = {prefix + member.attribute: _place(member) for member in spec.fixed}
    cover = list(words(spec))
    return "".join(word.code for word in cover), [_gathered(sources, word[1:]) for word in cover]


@cache
def unpacker(spec: Spec) -> Callable[[bytes, int], Any]:
    """`unpack(data, start)`, which makes the header. The caller has checked that all of it is there."""
    cover = list(words(spec))
    sources = {f"_{word.offset}": word[1:] for word in cover}
    values = [_gathered(sources, _place(member)) for member in spec.fixed]
    lines = ["def unpack(_data, _start):", f"    [{', '.join(sources)}] = _unpack(_data, _start)"]
    if spec.tail:
        lines.append(f"    _end = _start + {spec.size}")
    for member in spec.tail:
        size = str((member.form.bits or 0) // 8)
        if member.extent:
            count = values[spec.fields[member.extent.sizer].index]
            size = f"max(0, ({count}) * {member.extent.unit} + {member.extent.base})"
        lines.append(f"    {member.attribute} = _data[_end : (_end := _end + {size})]")
        value = f"_from_bytes({member.attribute})" if isinstance(member.form, Unsigned) else member.attribute
        values.append(f"{value} if {member.attribute} else None" if member.may_be_none else value)
    lines += [
        "    _header = _new(_cls)",
        f"    _header._values = ({''.join(f'{value}, ' for value in values)})",
        "    _header._seen = _computed",
        "    return _header",
    ]
    unpack: Callable[[bytes, int], Any] = define(
        f"unpack {spec.name}",
        lines,
        _unpack=struct.Struct(">" + "".join(word.code for word in cover)).unpack_from,
        _from_bytes=int.from_bytes,
        _new=object.__new__,
        _cls=spec.cls,
        _computed=spec.computed,
    )
    return unpack


def initialiser(spec: Spec) -> Callable[..., None]:
    """`__init__`. One test proves that all the integers fit; anything unusual goes field by field."""
    namespace: dict[str, Any] = {"_raws": spec.raws, "_NONE": frozenset()}
    parameters, overflows, values = [], ["0"], []
    for name, member in spec.fields.items():
        namespace[f"_default_{name}"] = member.default
        parameters.append(f"{name}=_default_{name}")
        if isinstance(member.form, Unsigned):
            overflow = f"{name} >> {member.form.bits}"
            overflows.append(f"(0 if {name} is None else {overflow})" if member.may_be_none else overflow)
            values.append(name)
        else:
            # Equal texts may stand for different bytes.
            remembered = 0 if isinstance(member.form, Characters) else 1024
            namespace[f"_raw_{name}"] = lru_cache(remembered, typed=True)(member.raw)
            values.append(f"_raw_{name}({name})")
    lines = [
        f"def __init__(_self, {', '.join(parameters)}):",
        "    _self._seen = _NONE",
        "    try:",
        f"        _overflow = {' | '.join(overflows[1:] or overflows)}",
        "        if _overflow.__class__ is int and not _overflow:",
        f"            _self._values = ({''.join(f'{value}, ' for value in values)})",
        "            return",
        "    except (TypeError, ValueError, OverflowError):",
        "        pass",
        f"    _self._values = _raws([{', '.join(spec.fields)}])",
    ]
    init: Callable[..., None] = define(f"init {spec.name}", lines, **namespace)
    init.__qualname__ = f"{spec.cls.__name__}.__init__"
    return init
