"""The column decoder gives the fields, lines and findings that the packet decoder gives."""

from collections.abc import Iterator
from random import Random

from ibwire import Frame
from ibwire.analysis.check.checker import check_tables
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.field_table import format_field_lines
from ibwire.cli.render.summary import format_summary_line
from ibwire.cli.render.summary_table import format_summary_lines
from ibwire.codec import registry
from ibwire.style import Style
from ibwire.table.dataframes import build_schema, is_list_column, to_data_frame
from ibwire.table.table import Table
from targets import samples

_NAMES = [entry.name for entry in registry.iter_named_values(with_analysis=False)]
_BETWEEN_FRAMES = b"<frame>"
# Each input tries one of so many shares of the fields: all at once would be ten times slower.
_SHARES = 96


def promise(data: bytes) -> None:
    """A byte that chooses the fields, a place and a mask that make a near twin of each frame, and the frames."""
    share, at, mask = data[:3].ljust(3, b"\0")
    parts = data[3:].split(_BETWEEN_FRAMES)[:8]
    # Twins land in one group unless the byte matters, so a byte that was overlooked shows.
    parts += [part[:at] + bytes([part[at] ^ mask]) + part[at + 1 :] for part in parts if at < len(part)]
    records = [samples.record_in(part, number) for number, part in enumerate(parts, 1)]
    table = Table(Batch.of(records), 0, 0, (samples.OTHER_PORT,))
    frames, previous_ns = [], 0
    for record in records:
        frames.append(Frame(record, 0, previous_ns, (samples.OTHER_PORT,)))
        previous_ns = previous_ns if record.time_ns is None else record.time_ns

    names = _NAMES[share % _SHARES :: _SHARES]
    for column in to_data_frame(table, build_schema(names)):
        name = column.name
        wanted = [tuple(frame.all(name)) or None if is_list_column(name) else frame[name] for frame in frames]
        assert list(map(samples.frozen, column.to_list())) == wanted, name

    layout, style = FieldLayout(), Style()
    assert format_field_lines(table, names, layout) == "".join(f"{layout.line(frame, names)}\n" for frame in frames)
    lines = "".join(f"{format_summary_line(frame, style)}\n" for frame in frames)
    assert format_summary_lines(table, style) == lines.encode()

    singly = [Table(Batch.of([frame._record]), udp_ports=table.udp_ports) for frame in frames]
    assert check_tables([table]).report(FileSet([])) == check_tables(singly).report(FileSet([]))


def seeds(draw: Random) -> Iterator[bytes]:
    frames = samples.frames(draw)
    draw.shuffle(frames)
    for at in range(0, len(frames), 3):
        choices = bytes([draw.randrange(_SHARES), draw.randrange(90), 1 << draw.randrange(8)])
        yield choices + _BETWEEN_FRAMES.join(frames[at : at + 3])
