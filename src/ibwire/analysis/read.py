"""`ibwire.read`: a capture as decoded frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ibwire.analysis.annotations.passes import FirstPass, copy_to_disk
from ibwire.capture.analysis_fields import NO_ANALYSIS, select_analysis_fields
from ibwire.capture.file_sets import make_input
from ibwire.capture.files import File, parse_filter, read_frames
from ibwire.capture.frames import Frame
from ibwire.capture.recognition import Storage

if TYPE_CHECKING:
    from ibwire.filters import Filter


def read(source: File, *, filter: str = "", udp_ports: Iterable[int] = (), storage: Storage = None) -> Iterator[Frame]:
    """Yield the frames of a capture as they arrive. The format is detected from the content.

    A last record cut short gives a `CaptureWarning`, and any other damage a `CaptureError`, each after the
    frames before it. `filter` is a display filter; `udp_ports` are ports besides 4791 that carry RoCE v2;
    a port on which a packet has a good ICRC is found without it. The first use of an `rdma.*` or `finding.*`
    field analyses the whole file. Storage connections are recognised, unless `storage` says what SENDs carry: "nvme",
    "nfs", "iser", "srp" or "none", or a dict of those by destination QP.
    """
    return _read_frames(source, parse_filter(filter), tuple(udp_ports), storage)


def _read_frames(source: File, wanted: Filter | None, udp_ports: tuple[int, ...], storage: Storage) -> Iterator[Frame]:
    file = make_input(source)
    if wanted and select_analysis_fields(wanted.names):
        file = copy_to_disk(file)
    analysis = FirstPass([file], udp_ports, storage=storage) if file.is_on_disk else NO_ANALYSIS
    frames = read_frames(file.source, udp_ports, name=file.name, analysis=analysis, storage=storage)
    yield from filter(wanted.matches, frames) if wanted else frames
