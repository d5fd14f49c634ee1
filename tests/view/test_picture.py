"""The picture of `ibwire view` in the README. Run as a program, with `tests` on the path, this draws it again."""

import asyncio
import contextlib
import io
import re
import xml.etree.ElementTree as ET

from rich.console import Console
from rich.segment import Segment, Segments
from rich.terminal_theme import TerminalTheme

from support import ROOT
from support.viewing import view

PICTURE, COLUMNS = ROOT / "docs/view.svg", 110
_COLORS = ["1d1f21", "f07178", "a5d178", "f0c674", "81a2be", "b294bb", "7fd1d1", "dcdfe4", "6b7280"]
_RGB = [tuple(bytes.fromhex(each)) for each in _COLORS]
THEME = TerminalTheme(_RGB[0], _RGB[7], _RGB[:8], [_RGB[8], *_RGB[1:8]])
# Rich's own fetches a font.
TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" xml:space="preserve">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; }}
.{unique_id}-title {{ font: bold 18px sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


async def draw():
    """Return the findings, and under them the screen that the keys lead to."""
    with contextlib.chdir(ROOT):
        async with view("pcaps/rxe-loss.pcap.gz", (COLUMNS, 30)) as user:
            await user.press("2")
            lines = [list(each) for each in user.list_strips()[:-2] if each.text.strip()]
            caption = "↓  Enter shows the finding's packets, and Tab goes to the fields"
            lines += [[], [Segment(caption.center(COLUMNS), Console().get_style("bold green"))], []]
            await user.press("enter", "j")
            await user.choose_field("aeth.syndrome")
            await user.press(*"jjjjjjj", *"kkkkkkk")
            lines += map(list, user.list_strips())
    console = Console(file=io.StringIO(), width=COLUMNS, record=True, color_system="truecolor")
    console.print(Segments(each for line in lines for each in (*Segment.simplify(line), Segment.line())), end="")
    title = "ibwire view pcaps/rxe-loss.pcap.gz"
    return console.export_svg(title=title, theme=THEME, code_format=TEMPLATE, unique_id="v", font_aspect_ratio=0.602)


def test_the_picture_leads_from_a_finding_to_its_bytes_and_needs_nothing_else():
    for picture in asyncio.run(draw()), PICTURE.read_text():
        text = "".join(ET.fromstring(picture).itertext()).replace("\xa0", " ")
        assert re.search(r"sent 2 NAKs.*finding.code == .*0x60 \(NAK.*Bytes \[54:55\]", text, re.DOTALL)
        assert not re.search(r"href|@import|url\([^#]", picture)


if __name__ == "__main__":
    PICTURE.write_text(asyncio.run(draw()))
