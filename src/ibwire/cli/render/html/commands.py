"""The commands that the page offers, which write the packets that a filter selects."""

import glob
import os
import shlex
from collections.abc import Iterable, Sequence

from ibwire.analysis.report import AnalysisReport


def list_commands(report: AnalysisReport, udp_ports: Iterable[int]) -> list[str]:
    """Return for each tap the `ibwire rewrite` command that lacks only its filter."""
    taps = list(dict.fromkeys(each.tap for each in report.files)) or [None]
    options = [word for port in udp_ports for word in ("--udp-port", str(port))]
    commands = []
    for number, tap in enumerate(taps, 1):
        source = _name_input([each.name for each in report.files if each.tap == tap])
        output = f"out-{number}.pcapng" if taps[1:] else "out.pcapng"
        commands.append(shlex.join(["ibwire", "rewrite", source, output, *options, "-Y"]))
    return commands


def _name_input(names: Sequence[str]) -> str:
    """Return the one argument that names just these files, or "FILE" if none does, as for a pipe."""
    if not (names and all(name.isprintable() and os.path.isfile(name) for name in names)):  # noqa: PTH113
        return "FILE"
    text = names[0]
    if names[1:]:
        start = os.path.commonprefix(names)  # noqa: RUF071
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
        text = f"{glob.escape(start)}*{glob.escape(end)}"
        if set(glob.glob(text)) != set(names):  # noqa: PTH207
            return "FILE"
    return f"./{text}" if text.startswith("-") else text
