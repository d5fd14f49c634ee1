"""Files and taps as tables."""

from collections.abc import Callable, Sequence

from ibwire.analysis.report import AnalysisReport, address_text
from ibwire.capture.file_sets import CaptureFile
from ibwire.cli.render.html.tables import Cell, Table, count, serial, table, text
from ibwire.headers.operations import label

_MOST_ROWS = 300


def file_table(files: Sequence[CaptureFile]) -> Table:
    columns: dict[str, Callable[[CaptureFile], Cell]] = {
        "File": lambda each: text(each.name),
        "Tap": lambda each: text(each.tap),
        "Frames": lambda each: count(each.frames),
        "Damage": lambda each: text(each.error),
    }
    return table("In the order in which they were read", files, columns, _MOST_ROWS)


def tap_tables(report: AnalysisReport) -> list[Table]:
    passages = table(
        "Between the taps",
        report.passages,
        {
            "Taps": lambda each: text(f"{each.from_tap} {'→' if each.is_direction_known else 'and'} {each.to_tap}"),
            "From": lambda each: text(address_text(each.source)),
            "To": lambda each: text(address_text(each.destination)),
            "Passed": lambda each: count(each.passed),
            "Lost": lambda each: count(each.lost),
            "Missed by the first tap": lambda each: count(each.missed_at_from),
            "By the second": lambda each: count(each.missed_at_to),
            "Not judged": lambda each: count(each.unjudged),
        },
        _MOST_ROWS,
    )
    lost = table(
        "Lost packets",
        [(passage, packet) for passage in report.passages for packet in passage.lost_packets],
        {
            "File": lambda pair: text(pair[1].file),
            "Frame": lambda pair: serial(pair[1].frame),
            "Never reached tap": lambda pair: text(pair[0].to_tap),
            "From": lambda pair: text(address_text(pair[0].source)),
            "To": lambda pair: text(f"{address_text(pair[0].destination)} QP {pair[1].dest_qp:#x}"),
            "Packet": lambda pair: text(label(pair[1].opcode)),
            "PSN": lambda pair: serial(pair[1].psn),
        },
        _MOST_ROWS,
    )
    return [each for each in (passages, lost) if each.rows]
