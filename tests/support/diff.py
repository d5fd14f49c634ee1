"""Running `diff` on lists of packets."""

import io
from contextlib import ExitStack, contextmanager

import ibwire
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.comparison import Comparison
from ibwire.analysis.diff.ignored import parse_ignored
from ibwire.capture.files import open_frame_reader


def capture(packets):
    file = io.BytesIO()
    ibwire.write(file, packets, format="pcap")
    return file.getvalue()


@contextmanager
def compare(a, b, *ignore):
    """The `Comparison` of two paths or lists of packets."""
    ignored = parse_ignored(ignore)
    with ExitStack() as files:
        sides = [IndexedCapture(name, ignored, files) for name in "ab"]
        for side, source in zip(sides, (a, b), strict=True):
            with open_frame_reader(io.BytesIO(capture(source)) if isinstance(source, list) else source) as file:
                side.read(file, None)
        yield Comparison(*sides, ignored)


def differences(a, b, *ignore):
    """As (kind, frame in A, frame in B, names), for paths or lists of packets."""
    with compare(a, b, *ignore) as comparison:
        return [
            (kind, a and a.number, b and b.number, [change.name for change in changes])
            for kind, a, b, changes in comparison
        ]
