"""Computing the expressions of a display filter for a whole table.

Integers are computed as arrays, and slices of fixed size are read as arrays. Any other function is called once for
each distinct combination of its arguments.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import product, zip_longest
from math import prod
from typing import Any

import numpy as np

from ibwire.codec import registry
from ibwire.filters.evaluation import combine
from ibwire.filters.layers import find_layers
from ibwire.filters.tree import (
    Arithmetic,
    Call,
    Comparison,
    Constant,
    Count,
    Division,
    Expression,
    Extreme,
    Field,
    FixedSlice,
    FrameData,
    HeaderBytes,
    Items,
)
from ibwire.table.columns import Array, Column, Rows, expand_to_column, factorize
from ibwire.table.fields import decode_occurrences
from ibwire.table.spans import BYTE_RANGES, Spans, locate_fact
from ibwire.table.table import Table

# The most columns that one operator may make by combining occurrences.
_MAX_COMBINATIONS = 64


def list_columns(table: Table, expression: Expression) -> list[Column]:
    """Return a column for each occurrence that an expression has in some frame of a table, which is not empty."""
    match expression:
        case Field(name, ()):
            return table.occurrences(name)
        case Field(name):
            return decode_occurrences(table.dissections, registry.lookup(name), expression)
        case Constant(value):
            return [Column(np.zeros(len(table), np.uint8), None, [value])]
        case FrameData() | HeaderBytes():
            return [spans.extract(table.batch) for spans in _locate(table, expression) or ()]
        case FixedSlice(_, (whole,), parts) if (located := _locate(table, whole)) is not None:
            return [spans.read_number(table.batch, parts) for spans in located]
        case Call(_, operands):
            combinations = combine([list_columns(table, each) for each in operands], _MAX_COMBINATIONS)
            return [_call(expression, columns) for columns in combinations]
        case Items(array):
            return [item for column in list_columns(table, array) for item in _split_items(column)]
        case Count(operand):
            counts = sum((column.present for column in list_columns(table, operand)), np.zeros(len(table), np.int64))
            return [Column(counts, counts > 0)]
        case Extreme(choose, operands):
            columns = [column for operand in operands for column in list_columns(table, operand)]
            return [reduce(partial(_choose, np.minimum if choose is min else np.maximum), columns)] if columns else []


def _locate(table: Table, expression: Expression) -> list[Spans] | None:
    """Return where each occurrence of an expression lies in the batch, or None if it is not a run of its bytes."""
    match expression:
        case FrameData():
            starts = table.batch.starts[table.rows]
            return [Spans(starts, starts + table.batch.sizes[table.rows])]
        case Field(name) if name in BYTE_RANGES:
            return [locate_fact(table.dissections, name)]
        case HeaderBytes(header, with_payload):
            layers: dict[int, list[tuple[Rows, Spans]]] = {}
            for group in table.groups:
                starts, sizes = group.frames.starts, group.frames.sizes
                for layer, placed in enumerate(find_layers(header, group.stack)):
                    spans = Spans(starts + placed.start, starts + (sizes if with_payload else placed.stop))
                    layers.setdefault(layer, []).append((group.rows, spans))
            return [Spans.merge(len(table), parts) for parts in layers.values()]
    return None


def _call(node: Call, columns: Sequence[Column]) -> Column:
    masks = [column.valid for column in columns if column.valid is not None]
    valid = reduce(np.logical_and, masks) if masks else None
    if isinstance(node, Arithmetic | Comparison) and any(column.dictionary is None for column in columns):
        result = _call_on_arrays(node, list(map(_to_array, columns)))
    else:
        result = _call_on_distinct(_skip_zero_divisor(node), columns)
    return result if valid is None else result._replace(valid=valid if result.valid is None else valid & result.valid)


def _skip_zero_divisor(node: Call) -> Callable[..., Any]:
    if isinstance(node, Division):
        return lambda left, right: node.function(left, right) if right else None
    return node.function


def _call_on_arrays(node: Call, arrays: list[Array]) -> Column:
    if isinstance(node, Arithmetic):
        arrays = _widen(arrays, node.function)
    if not isinstance(node, Division):
        return Column(node.function(*arrays))
    left, right = arrays
    result = node.function(left, np.where(right == 0, 1, right))
    return Column(result, np.broadcast_to(right != 0, len(result)))


def _call_on_distinct(function: Callable[..., Any], columns: Sequence[Column]) -> Column:
    arguments: Iterable[tuple[Any, ...]]
    varying = [column for column in columns if len(column.dictionary or ()) != 1] or columns[:1]
    if len(varying) == 1 and varying[0].dictionary is not None:
        which, arguments = varying[0].values, product(*(column.dictionary or () for column in columns))
    else:
        firsts, which = factorize(len(columns[0].values), [column.values for column in varying])
        arguments = zip(*(_list_values(column.take(firsts)) for column in columns), strict=True)
    return expand_to_column([None if None in each else function(*each) for each in arguments], which)


def _list_values(column: Column) -> list[Any]:
    values: list[Any] = column.values.tolist()
    return values if column.dictionary is None else list(map(column.dictionary.__getitem__, values))


def _to_array(column: Column) -> Array:
    """Return a column of integers as an array. A constant gives an array of one item, which NumPy repeats."""
    if column.dictionary is None:
        return column.values
    numbers = _pack([number or 0 for number in column.dictionary])
    return numbers if len(numbers) == 1 else numbers[column.values]


def _pack(numbers: list[int]) -> Array:
    least, most = min(numbers), max(numbers)
    if least >= 0:
        return np.array(numbers, np.min_scalar_type(most))
    return np.array(numbers, np.int64 if max(-least, most) < 2**63 else object)


def _widen(arrays: Sequence[Array], function: Callable[..., Any]) -> list[Array]:
    """Return arrays in types that hold all the function's results: Python's integers if need be."""
    if function in (operator.and_, np.minimum, np.maximum) and all(each.dtype.kind == "u" for each in arrays):
        return list(arrays)
    sizes = [max(-int(each.min()), int(each.max()), 1) for each in arrays]
    fits = (prod if function is operator.mul else sum)(sizes) < 2**63
    return [each.astype(np.int64 if fits else object, copy=False) for each in arrays]


def _choose(function: Callable[[Array, Array], Array], left: Column, right: Column) -> Column:
    """Return for each row the lesser or the greater of two columns, or the one that it has."""
    a, b = _widen([_to_array(left), _to_array(right)], function)
    has_left, has_right = left.present, right.present
    return Column(function(np.where(has_left, a, b), np.where(has_right, b, a)), has_left | has_right)


def _split_items(column: Column) -> list[Column]:
    """Return a column for the first item of each row's array, one for the second, and so on."""
    arrays = [each or () for each in column.dictionary or ()]
    lengths = np.array(list(map(len, arrays)))[column.values] * column.present
    return [Column(column.values, lengths > at, items) for at, items in enumerate(zip_longest(*arrays))]
