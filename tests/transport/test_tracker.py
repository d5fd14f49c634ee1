"""The tracker against a channel that knows what each frame really is."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import ibwire
from ibwire.capture.batch import Batch
from ibwire.table.table import Table
from ibwire.transport import events
from ibwire.transport.columns import extract_records
from ibwire.transport.engine import Limits
from ibwire.transport.gather import FIELDS
from ibwire.transport.records import read_packet
from ibwire.transport.rows import Detail, Label
from ibwire.transport.tracker import IS_COMPILED, Tracker

from support import PCAPS, ROOT
from support.conversations import EPOCH, SECOND, Tape, pair, write
from support.labels import (
    SCENES,
    annotate,
    count_mistakes,
    count_pairings,
    list_wrong_annotations,
    mix_scenes,
    play_scenes,
)

INTERPRETED = """
import importlib.util, sys, ibwire.transport
for name in ("gather", "engine"):
    path = f"{ibwire.transport.__path__[0]}/{name}.py"
    spec = importlib.util.spec_from_file_location(f"ibwire.transport.{name}", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
from ibwire.transport.tracker import IS_COMPILED
from support.labels import *
assert not IS_COMPILED
sys.stdout.buffer.write(annotate(mix_scenes(play_scenes([*SCENES] * 10, 0)), 100).tobytes())
"""


@cache
def get_frames():
    return mix_scenes(play_scenes([*SCENES] * 10, 0))


def feed(tracker, tape):
    tracker.feed(extract_records(Table(Batch.of(tape.records)), EPOCH).records)


@pytest.mark.parametrize("seed", range(6))
def test_annotations_equal_the_labels_and_no_finding_is_false(seed):
    assert count_mistakes([*SCENES] * 25, seed) == {}


@pytest.mark.parametrize("label", [Label.RESENT, Label.COPY, Label.OVERTAKEN])
def test_the_comparison_notices_a_label_that_is_missing(label):
    annotations = annotate(get_frames(), 1000).copy()
    annotations["label"] &= ~label
    assert list(list_wrong_annotations(get_frames(), annotations))


@pytest.mark.parametrize("size", [1, 7, 500])
def test_the_size_of_a_batch_changes_no_annotation(size):
    frames = get_frames()[:1500] if size == 1 else get_frames()
    assert np.array_equal(annotate(frames, size), annotate(frames, len(frames)))


def test_prefetching_changes_no_annotation():
    # It begins with the batch after that in which the flows have become many.
    frames, counts = mix_scenes(play_scenes([*SCENES] * 25, 0)), []
    tracker = Tracker(lambda flow: counts.append(len(tracker.engine.flows)), detail=Detail.ALL)
    assert np.array_equal(annotate(frames, 100, tracker), annotate(frames, len(frames)))
    assert max(counts) > 400


def test_a_lean_tracker_gives_the_same_labels_and_nothing_else():
    whole, lean = annotate(get_frames(), 1000), Tracker(detail=Detail.LABELLED, writes_messages=False)
    labelled = whole[whole["label"] & ~(Label.ANSWER | Label.MARKED) != 0]
    assert 0 < len(labelled) < len(whole)
    assert np.array_equal(annotate(get_frames(), 1000, lean), labelled)
    feed(lean := Tracker(detail=Detail.ALL, writes_messages=False), Tape().writes(pair(), 600))
    assert [bool(len(each)) for each in lean.take()[:4]] == [True, False, False, False]


@pytest.mark.skipif(not IS_COMPILED, reason="needs a C compiler when ibwire is installed")
def test_the_engine_gives_the_same_compiled_and_interpreted():
    done = subprocess.run([sys.executable, "-c", INTERPRETED], cwd=ROOT / "tests", capture_output=True)
    assert (done.stderr, done.stdout) == (b"", annotate(get_frames(), 100).tobytes())


@pytest.mark.parametrize("name", ["rxe-rc-opcodes.pcap", "rxe-rping-ipv6.pcap", "native.pcap", "mirror.pcap"])
def test_one_packet_gives_the_record_that_its_table_does(name):
    frames = list(ibwire.read(PCAPS / name))
    columns = extract_records(Table(Batch.of([each._record for each in frames])), 0).records
    singles = filter(None, (read_packet(each.packet, each.number, each.time_ns, each.interface) for each in frames))
    assert [tuple(getattr(each, field) for field in FIELDS) for each in singles] == columns.tolist() != []


@pytest.mark.parametrize("per_host", [2, 8, 50])
@pytest.mark.parametrize("psns", [range(2**24), range(200), [0]], ids=["random", "close", "zero"])
def test_lossy_connections_are_never_crossed_and_count_once(psns, per_host):
    counts = count_pairings(psns, per_host, 0, 200)
    assert (counts["crossed"], counts["messages"]) == (0, 4 * 200)
    assert counts["right"] >= (200 if len(psns) > 200 else 150 if per_host == 2 else 10)


def test_a_long_connection_is_reported_as_it_goes_and_holds_little():
    tracker = Tracker()
    feed(tracker, Tape().writes(pair(), 600))
    assert (len(tracker.take().messages) > 500, tracker.engine.held < 100) == (True, True)


def test_past_its_limit_the_tracker_closes_the_connections_that_are_idle_longest():
    closed, tape = [], Tape()
    for number in range(30):
        tape.writes(pair(number))
    feed(tracker := Tracker(lambda flow: closed.append(flow.qp), Limits(flows=16)), tape)
    assert len(tracker.engine.flows) <= 16
    assert closed == list(range(0x200, 0x200 + tracker.evictions[0])) != []


def test_a_live_capture_reports_a_silence_once_the_time_has_passed():
    tape = Tape().writes(connection := pair(), 3)
    tape.add(*write(connection))
    feed(tracker := Tracker(), tape)
    tracker.advance(SECOND // 2, idle_ns=SECOND)
    assert tracker.take_events() == []
    tracker.advance(2 * SECOND, idle_ns=SECOND)
    assert [(type(each), each.frame) for each in tracker.take_events()] == [(events.Unanswered, 7)]
