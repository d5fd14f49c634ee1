"""Generates fast Python code for one header: a constructor, an unpacker, a packer and `as_dict`.

Each is generated when it is first needed, so that importing a hundred headers costs nothing.
"""

import linecache
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ibwire.codec.fields import Field
from ibwire.codec.forms import Address, Form, LittleEndian, Unsigned, WireText
from ibwire.codec.spec import Spec

_INTEGER_CODES = {8: "Q", 4: "I", 2: "H", 1: "B"}
_CACHED_VALUES = 1024


def compile_function(title: str, lines: Sequence[str], **namespace: Any) -> Any:
    """Return the function that `lines` define. Tracebacks and debuggers can show its source."""
    filename, source = f"<ibwire {title}>", "\n".join(lines) + "\n"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), namespace, defined)
    (function,) = defined.values()
    return function


class _Word(NamedTuple):
    """One item of a `struct` format. `offset` and `bits` place it in the header."""

    code: str
    offset: int
    bits: int


def _split_into_words(spec: Spec) -> Iterator[_Word]:
    """Yield the `struct` items of the fixed part: each run of fields between byte boundaries, in as few as can be."""
    start = end = 0
    for member in spec.fixed:
        end += member.form.bits or 0
        if type(member.form) is not Unsigned:
            yield _Word(f"{(end - start) // 8}s", start, end - start)
            start = end
        while end % 8 == 0 and start < end:
            size = next(size for size in _INTEGER_CODES if 8 * size <= end - start)
            yield _Word(_INTEGER_CODES[size], start, 8 * size)
            start += 8 * size


def _shift_expression(source: str, source_place: tuple[int, int], target_place: tuple[int, int]) -> str:
    """Return an expression that moves the bits shared by two (offset, width) spans to their place in the target."""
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


def _combine_expression(sources: dict[str, tuple[int, int]], target: tuple[int, int]) -> str:
    return " | ".join(filter(None, (_shift_expression(name, place, target) for name, place in sources.items())))


def _join(items: Iterable[str]) -> str:
    """Return the items of a tuple or a list, however few."""
    return "".join(f"{item}, " for item in items)


def _bit_span(member: Field) -> tuple[int, int]:
    return member.offset or 0, member.form.bits or 0


def _to_integer(member: Field, source: str) -> str:
    """Return an expression for the integer that a field's bytes stand for."""
    return f"_from_bytes({source}, 'little')" if isinstance(member.form, LittleEndian) else f"_from_bytes({source})"


def generate_pack_arguments(spec: Spec, prefix: str) -> tuple[str, list[str]]:
    """Return the `struct` codes of the fixed part, and its arguments from variables named `prefix` + field."""
    sources = {}
    for member in spec.fixed:
        swap = f".to_bytes({member.form.bits // 8}, 'little')" if isinstance(member.form, LittleEndian) else ""
        sources[prefix + member.attribute + swap] = _bit_span(member)
    words = list(_split_into_words(spec))
    return "".join(word.code for word in words), [_combine_expression(sources, word[1:]) for word in words]


@cache
def compile_unpacker(spec: Spec) -> Callable[[bytes, int], Any]:
    """Return `unpack(data, start)`, which makes the header. The caller must check that all of its bytes are there."""
    words = list(_split_into_words(spec))
    sources = {f"_{word.offset}": word[1:] for word in words}
    values = []
    for member in spec.fixed:
        value = _combine_expression(sources, _bit_span(member))
        values.append(_to_integer(member, value) if isinstance(member.form, LittleEndian) else value)
    lines = ["def unpack(_data, _start):"]
    if spec.tail or values != list(sources):
        lines.append(f"    [{_join(sources)}] = _unpack(_data, _start)")
    if spec.tail:
        lines.append(f"    _end = _start + {spec.size}")
    for member in spec.tail:
        size = str((member.form.bits or 0) // 8)
        if member.extent:
            count = values[spec.fields[member.extent.sizer].index]
            size = f"({count}) * {member.extent.unit} + {member.extent.base}"
            modulus = member.extent.modulus
            size = f"({size}) % {modulus}" if modulus else f"(_size if (_size := {size}) > 0 else 0)"
        lines.append(f"    {member.attribute} = _data[_end : (_end := _end + {size})]")
        value = _to_integer(member, member.attribute) if isinstance(member.form, Unsigned) else member.attribute
        values.append(f"{value} if {member.attribute} else None" if member.is_optional else value)
    lines += [
        "    _header = _new(_cls)",
        f"    _header._values = ({_join(values)})" if lines[1:] else "    _header._values = _unpack(_data, _start)",
        "    _header._derived = _computed",
        "    return _header",
    ]
    unpack: Callable[[bytes, int], Any] = compile_function(
        f"unpack {spec.name}",
        lines,
        _unpack=struct.Struct(">" + "".join(word.code for word in words)).unpack_from,
        _from_bytes=int.from_bytes,
        _new=object.__new__,
        _cls=spec.cls,
        _computed=spec.computed,
    )
    return unpack


@cache
def compile_as_dict(spec: Spec) -> Callable[[Any], dict[str, Any]]:
    """Return the header's `as_dict`, which converts each field as `Field.value` does."""
    namespace: dict[str, Any] = {"_spec": spec, "_compile": compile_as_dict}
    items = []
    for name, member in spec.fields.items():
        value = name
        if member.enum:
            namespace[f"_value_{name}"], value = member.enum._value2member_map_, f"_value_{name}.get({name}, {name})"
        elif type(member.form).value is not Form.value:
            convert = member.value if member.may_be_none else member.form.value
            # A capture has far fewer hosts than packets.
            convert = lru_cache(_CACHED_VALUES)(convert) if isinstance(member.form, Address) else convert
            namespace[f"_value_{name}"], value = convert, f"_value_{name}({name})"
        items.append(f"{name!r}: {value}")
    lines = [
        "def as_dict(_self):",
        "    if _self._spec is not _spec:  # a subclass has inherited it",
        "        return _compile(_self._spec)(_self)",
        f"    [{', '.join(spec.fields)}] = _self._values",
        f"    return {{{', '.join(items)}}}",
    ]
    as_dict: Callable[[Any], dict[str, Any]] = compile_function(f"as_dict {spec.name}", lines, **namespace)
    return as_dict


def compile_init(spec: Spec) -> Callable[..., None]:
    """Return the header's `__init__`. One test checks that all the integers fit; if not, each field is checked."""
    namespace: dict[str, Any] = {"_to_raw": spec.to_raw, "_NONE": frozenset()}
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
            cache_size = 0 if isinstance(member.form, WireText) else _CACHED_VALUES
            namespace[f"_raw_{name}"] = lru_cache(cache_size, typed=True)(member.raw)
            values.append(f"_raw_{name}({name})")
    lines = [
        f"def __init__(_self, {', '.join(parameters)}):",
        "    _self._derived = _NONE",
        "    try:",
        f"        _overflow = {' | '.join(overflows[1:] or overflows)}",
        "        if _overflow.__class__ is int and not _overflow:",
        f"            _self._values = ({_join(values)})",
        "            return",
        "    except (TypeError, ValueError, OverflowError):",
        "        pass",
        f"    _self._values = _to_raw([{', '.join(spec.fields)}])",
    ]
    init: Callable[..., None] = compile_function(f"init {spec.name}", lines, **namespace)
    init.__qualname__ = f"{spec.cls.__name__}.__init__"
    return init
