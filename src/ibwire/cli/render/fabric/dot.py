"""A fabric in Graphviz's DOT language, and what Graphviz draws from that."""

import shutil
import subprocess
from collections.abc import Iterator
from itertools import groupby

from ibwire.cli.render.fabric.sketch import INK, SLOW, sketch
from ibwire.errors import Error
from ibwire.fabric import Fabric

# Graphviz takes minutes to lay out a fat tree with more.
MOST_LINES = 1000


def dot_text(fabric: Fabric, *, everything: bool = True) -> Iterator[str]:
    boxes, lines = sketch(fabric, everything=everything)
    names = {box: f"n{index}" for index, box in enumerate(boxes)}
    yield "graph fabric {"
    yield "  graph [ranksep=1];"
    yield f'  node [shape=box, fontname="sans-serif", fontsize=11, color="{INK}"];'
    yield f'  edge [fontname="sans-serif", fontsize=9, color="{INK}", fontcolor="{INK}"];'
    for box, name in names.items():
        look = (
            f'style="rounded,filled{",dashed" * box.is_unknown}", fillcolor="{box.fill}"'
            + ", penwidth=2" * box.is_local
        )
        yield f"  {name} [label={_quoted(*box.lines)}, tooltip={_quoted(box.detail)}, {look}];"
    for _, tier in groupby(sorted(boxes, key=lambda box: box.tier), lambda box: box.tier):
        yield f"  {{ rank=same; {' '.join(f'{names[box]};' for box in tier)} }}"
    for line in lines:
        look = f"penwidth={line.weight}" + f', color="{SLOW}", fontcolor="{SLOW}"' * line.is_slow
        ends = " -- ".join(names[box] for box in line.ends)
        yield f"  {ends} [label={_quoted(line.label)}, tooltip={_quoted(line.detail[:1000])}, {look}];"
    yield "}"


def drawn_by_graphviz(fabric: Fabric, form: str, *, everything: bool) -> bytes:
    program = shutil.which("dot")
    if not program:
        raise Error(
            f"{form.upper()} needs Graphviz's `dot`, which is not on the PATH. SVG needs nothing: -o fabric.svg"
        )
    text = list(dot_text(fabric, everything=everything))
    if len(sketch(fabric, everything=everything)[1]) > MOST_LINES:
        raise Error(f"{form.upper()} is limited to {MOST_LINES:,} edges. SVG has no limit: -o fabric.svg")
    done = subprocess.run([program, f"-T{form}"], input="\n".join(text).encode(), capture_output=True)
    if done.returncode:
        raise Error(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _quoted(*lines: str) -> str:
    """In a label Graphviz also expands escapes such as \\N, and entities such as &lt;."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
