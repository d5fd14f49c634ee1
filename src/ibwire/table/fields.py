"""The columns of one header's fields, in a group of frames."""

from typing import Any

import numpy as np

from ibwire.codec.fields import Field, ListView, View
from ibwire.codec.forms import Numbers, Unsigned
from ibwire.codec.places import Placed
from ibwire.table.columns import Column, kinds
from ibwire.table.groups import Frames


def field_column(frames: Frames, placed: Placed, member: Field) -> Column | None:
    bits = placed.bits(member)
    if member.may_be_none and not bits.mask:
        return None
    if isinstance(member.form, Unsigned):
        return Column(frames.read(bits))
    firsts, which = kinds(len(frames), frames.words(bits.start, bits.stop))
    size, data = bits.stop - bits.start, frames.octets(bits.start, bits.stop)[firsts].tobytes()
    return Column(which, None, [member.form.value(data[at * size : (at + 1) * size]) for at in range(len(firsts))])


def view_column(frames: Frames, placed: Placed, view: View) -> Column | None:
    fields: dict[str, Any] = {}
    for name in view.reads:
        member = placed.spec.fields[name]
        if (column := field_column(frames, placed, member)) is None:
            return None
        if isinstance(view, ListView):
            return column._replace(dictionary=[view.of({name: value}) for value in column.dictionary or ()])
        # With the rows last, `this.array[i]` is a column too.
        values = np.array(column.dictionary)[column.values].T if isinstance(member.form, Numbers) else column.values
        fields[name] = values.astype(np.uint64)
    return Column(view.expression(fields), view.when(fields) if view.when else None)
