"""Running `diff` on lists of packets."""

import io

import ibwire
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.comparison import Comparison
from ibwire.analysis.diff.fields import parse_ignored


def capture(packets):
    file = io.BytesIO()
    ibwire.write(file, packets, format="pcap")
    return file.getvalue()


def differences(a, b, *ignore):
    """As (kind, frame in A, frame in B, names), for paths or lists of packets."""
    ignored = parse_ignored(ignore)
    sources = (io.BytesIO(capture(each)) if isinstance(each, list) else each for each in (a, b))
    sides = [IndexedCapture(ibwire.read(source), ignored, io.BytesIO()) for source in sources]
    return [
        (kind, a and a.number, b and b.number, [change.name for change in changes])
        for kind, a, b, changes in Comparison(*sides, ignored)
    ]
