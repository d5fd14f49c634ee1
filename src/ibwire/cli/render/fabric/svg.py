"""A fabric as SVG, in tiers. Each box and line has its details as a tooltip."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape
from statistics import fmean

from ibwire.cli.render.fabric.sketch import INK, MOST_BOXES, SLOW, Box, Line, sketch
from ibwire.fabric import Fabric

_LETTER, _LINE, _PADDING, _GAP, _MARGIN = 7.3, 15, 10, 24, 40
_LEAST_RISE = 150
_SORTING_PASSES = 3

Points = dict[Box, tuple[float, float]]


def svg_text(fabric: Fabric, *, everything: bool) -> Iterator[str]:
    boxes, lines = sketch(fabric, everything=everything)
    tiers = _in_order(boxes, lines)
    inner = max((sum(_width(box) + _GAP for box in tier) for tier in tiers), default=0)
    rise = max(_LEAST_RISE, inner / 12)
    width, height = inner + 2 * _MARGIN, rise * max(0, len(tiers) - 1) + 4 * _MARGIN
    centres: Points = {}
    for level, tier in enumerate(tiers):
        left, gap = float(_MARGIN), (inner - sum(map(_width, tier))) / len(tier)
        for box in tier:
            centres[box] = left + (gap + _width(box)) / 2, height - 1.5 * _MARGIN - level * rise
            left += gap + _width(box)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12" text-anchor="middle">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    labels, taken = [], list[tuple[float, float, float]]()
    for line in sorted(lines, key=lambda line: line.is_slow):
        path, spots = _course(line, centres)
        colour = SLOW if line.is_slow else INK
        look = f'fill="none" stroke="{colour}" stroke-width="{line.weight}"'
        yield f'<path d="{path}" {look}><title>{escape(line.detail)}</title></path>'
        if line.is_slow or len(lines) <= MOST_BOXES // 4:
            size = len(line.label) * 6.2 + 4
            x, y = min(spots, key=lambda spot: _overlaps(spot, size, taken[-MOST_BOXES:]))
            taken.append((x, y, size))
            labels.append(f'<rect x="{x - size / 2:.0f}" y="{y - 7:.0f}" width="{size:.0f}" height="13" fill="white"/>')
            labels.append(f'<text x="{x:.0f}" y="{y + 3:.0f}" font-size="10" fill="{colour}">{line.label}</text>')
    yield from labels
    for box, (x, y) in centres.items():
        yield from _box(box, x, y)
    yield "</svg>"


def _in_order(boxes: list[Box], lines: list[Line]) -> list[list[Box]]:
    """Each tier, sorted so that a box is near the middle of its neighbours and few lines cross."""
    tiers: list[list[Box]] = [[] for _ in range(1 + max((box.tier for box in boxes), default=-1))]
    neighbours = defaultdict(list)
    for box in boxes:
        tiers[box.tier].append(box)
    for upper, lower in (line.ends for line in lines):
        if upper.tier != lower.tier:
            neighbours[upper].append(lower)
            neighbours[lower].append(upper)
    places = {box: (index + 0.5) / len(tier) for tier in tiers for index, box in enumerate(tier)}
    for tier in tiers * _SORTING_PASSES + tiers[:1]:
        tier.sort(key=lambda box: fmean(places[each] for each in neighbours[box] or [box]))
        places |= {box: (index + 0.5) / len(tier) for index, box in enumerate(tier)}
    return [tier for tier in tiers if tier]


def _width(box: Box) -> float:
    return max(map(len, box.lines)) * _LETTER + 2 * _PADDING


def _height(box: Box) -> float:
    return len(box.lines) * _LINE + _PADDING


def _course(line: Line, centres: Points) -> tuple[str, list[tuple[float, float]]]:
    """A path, and the spots where its label may go."""
    upper, lower = line.ends
    (x1, y1), (x2, y2) = centres[upper], centres[lower]
    y2 -= _height(lower) / 2
    if upper.tier == lower.tier:
        # An arch over the tier, or a loop for the links inside one vertex.
        y1, spread = y1 - _height(upper) / 2, 40 * (upper is lower)
        top = min(y1, y2) - 45
        path = f"M{x1:.0f} {y1:.0f}C{x1 - spread:.0f} {top:.0f} {x2 + spread:.0f} {top:.0f} {x2:.0f} {y2:.0f}"
        return path, [(x1 + (x2 - x1) * along, top + 11) for along in (0.5, 0.35, 0.65)]
    y1 += _height(upper) / 2
    # Lines cross half-way, so the labels go to either side of that.
    spots = [(x1 + (x2 - x1) * along, y1 + (y2 - y1) * along) for along in (0.75, 0.3, 0.88, 0.45, 0.6)]
    return f"M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}", spots


def _overlaps(spot: tuple[float, float], size: float, taken: list[tuple[float, float, float]]) -> int:
    return sum(abs(spot[0] - x) < (size + other) / 2 and abs(spot[1] - y) < _LINE for x, y, other in taken)


def _box(box: Box, x: float, y: float) -> Iterator[str]:
    width, height = _width(box), _height(box)
    look = (
        f'fill="{box.fill}" stroke="{INK}" stroke-width="{1 + box.is_local}"' + ' stroke-dasharray="4"' * box.is_unknown
    )
    yield f"<g><title>{escape(box.detail)}</title>"
    corner = f'x="{x - width / 2:.0f}" y="{y - height / 2:.0f}"'
    yield f'<rect {corner} width="{width:.0f}" height="{height}" rx="5" {look}/>'
    for row, text in enumerate(box.lines, 1):
        weight = f' fill="{INK}"' if row > 1 else ' font-weight="bold"'
        yield f'<text x="{x:.0f}" y="{y - height / 2 + row * _LINE + 1:.0f}"{weight}>{escape(text)}</text>'
    yield "</g>"
