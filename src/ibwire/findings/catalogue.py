"""The catalogue of findings, which is the TOML files beside this module, and the wording of a finding from it.

A file has a table for each code, the most urgent first:

    ["loss.nak"]
    severities = ["warning"]   # the first is the default
    meaning = "..."            # for the reference page; so is `causes`, which is optional
    message = "..."            # or a table `messages`, with one for each variant
    advice = "..."             # optional
    blames = "responder"       # optional, on a connection: the end whose host is at fault

A message and an advice are Jinja templates over a detection's facts. They may use the filters in `_FILTERS`,
`frame(number)`, `here`, `has_many_taps`, and `{% include "name" %}` for an entry of any file's `[phrases]`.
"""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any, get_args

from ibwire.findings import Detection, Diagnosis, Finding, Severity
from ibwire.findings.evidence import collect_frames, format_frame_filter, list_ranges
from ibwire.units import counted, format_bytes, format_duration, format_rate

if TYPE_CHECKING:
    import jinja2

# The names of the files, and their headings on the reference page.
SUBJECTS = {
    "jobs": "Jobs",
    "storage": "Storage",
    "rules": "Rules of the transport",
    "connections": "Connections",
    "taps": "Between taps",
    "links": "Flow control",
    "gateways": "Gateways",
    "fabric": "The fabric",
    "packets": "Packets",
    "capture": "The capture",
}


@dataclass(frozen=True)
class Entry:
    """What the catalogue has for one code."""

    code: str
    subject: str
    severities: list[Severity]
    meaning: str
    causes: str = ""
    message: str = ""
    messages: Mapping[str, str] = field(default_factory=dict)
    advice: str = ""
    blames: str = ""


@cache
def _load(subject: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(f"{subject}.toml").read_text(encoding="utf-8"))


@cache
def list_entries() -> dict[str, Entry]:
    """Return every entry by its code, in the catalogue's order."""
    tables = ((subject, code, table) for subject in SUBJECTS for code, table in _load(subject).items())
    return {code: Entry(code, subject, **table) for subject, code, table in tables if code != "phrases"}


def get_severity(detection: Detection) -> Severity:
    """Return a detection's own severity, or else the default of its code."""
    allowed = list_entries()[detection.code].severities
    # Whatever a test bench does on purpose is `info`.
    assert detection.severity in (None, "info", *allowed), f"{detection.code} cannot be {detection.severity}"
    return detection.severity or allowed[0]


def rank_severity(detection: Detection) -> int:
    """Return 0 for an error, 1 for a warning and 2 for info, as a key that sorts the worst first."""
    return get_args(Severity).index(get_severity(detection))


@dataclass(frozen=True)
class Formatter:
    """Puts detections into words. It is the last step, when it is known which file each frame is in."""

    # From a frame's number in the whole capture to its file and its number there.
    locate: Callable[[int], tuple[str, int]] | None = None
    has_many_files: bool = False
    has_many_taps: bool = False
    # The starts of the codes that an analysis of the whole capture, with no options, may not find in the same frames.
    # Their filters list frames.
    unrepeatable: tuple[str, ...] = ()

    def format_message(self, detection: Detection) -> str:
        entry = list_entries()[detection.code]
        template = entry.messages[detection.variant] if detection.variant else entry.message
        if detection.prefix or detection.suffix:
            phrases = _list_phrases()
            template = f"{phrases.get(detection.prefix, '')} {template} {phrases.get(detection.suffix, '')}"
        return self._render(template, detection)

    def make_finding(self, detection: Detection) -> Finding:
        frames, files = self._locate(detection.frames)
        words = detection.code, get_severity(detection), self.format_message(detection)
        return Finding(*words, detection.count, frames, files=files, filter=self._make_filter(detection))

    def make_diagnosis(self, detection: Detection) -> Diagnosis:
        """Return the finding with its advice and its connections, as `analyze` reports it."""
        advice = self._render(list_entries()[detection.code].advice, detection)
        finding = vars(self.make_finding(detection))
        return Diagnosis(**finding, advice=advice, connections=detection.connections, hosts=detection.hosts)

    def _make_filter(self, detection: Detection) -> str:
        if not (detection.frames and detection.code.startswith(self.unrepeatable)):
            return detection.filter or " && ".join(
                filter(None, [f'finding.code == "{detection.code}"', detection.narrowing])
            )
        ranges = (each for span in list_ranges(collect_frames(detection)) for each in self._split_by_file(*span))
        listed = format_frame_filter(list(ranges), names_files=self.has_many_files)
        return f"({detection.filter}) && ({listed})" if detection.filter else listed

    def _split_by_file(self, first: int, last: int) -> list[tuple[str, int, int]]:
        parts = []
        while last >= first:
            file, number = self.locate(last) if self.locate else ("", last)
            parts.append((file, max(1, number - (last - first)), number))
            last -= number
        return parts[::-1]

    def _locate(self, frames: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[str, ...]]:
        if not self.locate:
            return frames, ()
        places = list(map(self.locate, frames))
        return tuple(number for _, number in places), tuple(file for file, _ in places)

    def _name_frame(self, number: int) -> str:
        if not self.locate or not self.has_many_files:
            return f"frame {number}"
        return "frame {1} of {0}".format(*self.locate(number))

    def _render(self, template: str, detection: Detection) -> str:
        # Most advice is plain text, and jinja2 is slow to import and to run.
        if "{" not in template:
            return _join_lines(template)
        parts = _compile(template).generate(
            {"count": detection.count, "frames": detection.frames, "variant": detection.variant, **detection.facts},
            frame=self._name_frame,
            here="the taps" if self.has_many_taps else "this point",
            has_many_taps=self.has_many_taps,
        )
        # A sentence that is left out leaves its spaces. Those within a fact, such as a file's name, must stay.
        text = ""
        for part in parts:
            text += part.lstrip(" ") if text[-1:] in " " else part
        return text.rstrip(" ")


def _list(values: Iterable[object], noun: str = "", plural: str = "", *, most: int = 4, has_more: bool = False) -> str:
    """Return such as "PSN 7", "PSNs 7 and 9" or "PSNs 1, 2, 3, 4 and more"."""
    texts = list(dict.fromkeys(map(str, values)))
    if has_more or len(texts) > most:
        texts = [*texts[:most], "more"]
    if not texts[1:]:
        return " ".join([noun, *texts]).strip()
    return f"{plural or (noun and noun + 's')} {', '.join(texts[:-1])} and {texts[-1]}".strip()


def format_percent(share: float) -> str:
    """Return a fraction as a percentage to three figures, such as "12.5%" or "under 0.1%"."""
    return "under 0.1%" if 0 < share < 0.001 else f"{100 * share:.3g}%"


_FILTERS: dict[str, Callable[..., str]] = {
    "counted": counted,
    "duration": format_duration,
    "bytes": format_bytes,
    "rate": format_rate,
    "listed": _list,
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "fine_percent": format_percent,
    "hex": lambda value, digits=0: f"{value:#0{digits + 2}x}",
    "times": lambda count: {1: "once", 2: "twice"}.get(count, f"{count:,} times"),
}


def _join_lines(template: str) -> str:
    return " ".join(template.split())


@cache
def _list_phrases() -> dict[str, str]:
    return {name: _join_lines(text) for each in SUBJECTS for name, text in _load(each).get("phrases", {}).items()}


@cache
def _make_environment() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.DictLoader(_list_phrases()), undefined=jinja2.StrictUndefined)
    environment.filters |= _FILTERS
    return environment


@cache
def _compile(template: str) -> jinja2.Template:
    return _make_environment().from_string(_join_lines(template))


def write_reference() -> Iterator[str]:
    """Yield the lines of the manual's page of findings."""
    yield "# Findings"
    yield ""
    yield "Scripts should match a finding's `code`, which is [stable](stability.md); its wording may change. An `error`"
    yield "makes `check` and `analyze` exit 1. What the capture path did is `info`. This page is generated from the"
    yield "catalogue in `src/ibwire/findings/`."
    for subject, heading in SUBJECTS.items():
        yield from ("", f"## {heading}", "", "| Code | Severity | Meaning | Usual causes |", "|---|---|---|---|")
        for entry in list_entries().values():
            if entry.subject == subject:
                cells = f"`{entry.code}`", ", ".join(entry.severities), entry.meaning, entry.causes
                yield f"| {' | '.join(map(_join_lines, cells))} |"
