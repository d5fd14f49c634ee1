"""Random conversations of every kind in one capture, and what the tracker and `analyze` get wrong about them.

`python tests/support/labels.py N` reports that for N conversations, and how half as many lossy ones are paired.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

import ibwire
from ibwire.capture.batch import Batch
from ibwire.capture.record import Record
from ibwire.table.table import Table
from ibwire.transport.columns import extract_records
from ibwire.transport.rows import Detail, Label
from ibwire.transport.tracker import Tracker

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.channel import Conditions, Conversation

SCENES = {
    "bad tap": {"tap_drop": 0.1, "tap_copy": 0.1},
    "go-back-N": {"drop": 0.08},
    "go-back-N, mirrored": {"drop": 0.08, "tap_copy": 1},
    "selective by NAK": {"drop": 0.08, "selective": "NAK"},
    "selective by timer": {"drop": 0.08, "selective": "timer"},
    "spraying": {"reorder": 0.4, "is_tolerant": True},
    "restart": {},
    "tenants": {},
    "sampling": {"tap_drop": 0.8},
}
LOSSES = {"loss.nak", "loss.timeout", "loss.read_response", "resend.unexplained"}
RESTART_NS = 2 * 10**9


class Scene(NamedTuple):
    """The conversations between one pair of hosts."""

    name: str
    conditions: Conditions
    played: list
    work: list


def play_scene(name, host, random, seed):
    """Return a scene. `random` decides its messages, and `seed` what becomes of them."""
    operations = ["WRITE", "SEND"] + ["READ"] * ("selective" not in name)
    work = [(random.choice(operations), random.choice([0, 8, 256, 700, 1500])) for _ in range(random.randint(3, 12))]
    link = "roce-v2" if name == "tenants" else random.choice(["roce-v2", "infiniband"])
    options = {"psn": random.choice([0, 5000, 2**24 - 7]), "link": link, "host": host}
    dice = Random(f"{seed} {host}")
    path = Conditions(place=dice.choice([0, 0.5, 1]), delay_ns=dice.choice([1_500, 10_000, 400_000]))
    conditions = replace(path, has_ip_ids=dice.random() < 0.5, **SCENES[name])
    vlans = {"tenants": (100, 200), "restart": (None, None)}.get(name, (None,))
    played = [Conversation(work, conditions, dice.random(), vlan=vlan, **options).play() for vlan in vlans]
    if name == "restart":
        played[1].capture = [(time + RESTART_NS, packet) for time, packet in played[1].capture]
    return Scene(name, conditions, played, work)


def mix_scenes(scenes):
    """Return the frames of all scenes in order of time, as (time, packet, scene, conversation, label)."""
    frames = [
        (time, packet, host, part, label)
        for host, scene in enumerate(scenes)
        for part, played in enumerate(scene.played)
        for (time, packet), label in zip(played.capture, played.labels, strict=True)
    ]
    return sorted(frames, key=lambda each: each[0])


def annotate(frames, batch_size, tracker=None):
    """Return the tracker's annotations, in the order of the frames."""
    tracker = tracker or Tracker(detail=Detail.ALL)
    records = [
        Record(n, time, data := bytes(packet), len(data), packet.link) for n, (time, packet, *_) in enumerate(frames, 1)
    ]
    for at in range(0, len(records), batch_size):
        tracker.feed(extract_records(Table(Batch.of(records[at : at + batch_size])), 0).records)
    tracker.finish(frames[-1][0])
    return np.sort(tracker.take().annotations, order="frame")


def list_wrong_annotations(frames, annotations):
    """Yield the scene's index and the mistake, for each frame whose annotation contradicts its label."""
    assert annotations["frame"].tolist() == list(range(1, len(frames) + 1))
    seen, owners, highest = set(), defaultdict(set), defaultdict(int)
    columns = (annotations[name].tolist() for name in ("label", "message", "flow"))
    for (_, _, host, part, truth), label, message, flow in zip(frames, *columns, strict=True):
        owners["flow", flow].add((host, part))
        if message > 0:
            owners["message", message].add((host, part, truth.message))
        if truth.is_copy != bool(label & Label.COPY):
            yield host, f"{truth.kind} {'not ' * truth.is_copy}called a copy"
        elif truth.kind in ("request", "resend") and not truth.is_copy:
            is_repeat, is_late = (host, part, truth.place) in seen, truth.place < highest[host, part]
            if truth.kind == "request" and label & Label.RESENT:
                yield host, "request called a resend"
            # Past the place of a loss, the resend of a last packet is its first sighting.
            if truth.kind == "resend" and (is_repeat or is_late) and not label & Label.RESENT:
                yield host, "resend not called one"
            if truth.kind == "request" and is_late != bool(label & Label.OVERTAKEN):
                yield host, f"request {'not ' * is_late}called overtaken"
            seen.add((host, part, truth.place))
            highest[host, part] = max(highest[host, part], truth.place)
    yield from ((min(own)[0], f"two in one {kind}") for (kind, _), own in owners.items() if len(own) > 1)


def list_false_findings(scenes, frames):
    """Yield the scene's index and the mistake, for each finding or figure of `analyze` that is untrue."""
    by_host = defaultdict(list)
    for each in ibwire.analyze(frame[:2] for frame in frames).connections:
        address = each.ends[0].address
        by_host[(address - 1) // 2 if isinstance(address, int) else int(address.split(".")[2]) - 2].append(each)
    for host, scene in enumerate(scenes):
        events, connections = sum((each.events for each in scene.played), Counter()), by_host[host]
        allowed = LOSSES if events["resend"] else set()
        for finding in (each for connection in connections for each in connection.findings):
            conditions = {
                "capture.gap": events["tap drop"],
                "capture.duplicate": events["seen twice"],
                "reorder.seen": events["reorder"],
                "qp.reused": scene.name == "restart",
            }
            if not conditions.get(finding.code, finding.severity == "info" or finding.code in allowed):
                yield host, finding.code
        if not events["tap drop"]:
            figures = [(each.messages, each.payload_bytes, each.ends[1].qpn) for each in connections]
            if figures != [(len(scene.work), sum(size for _, size in scene.work), 33)] * len(scene.played):
                yield host, "wrong figures"


def play_scenes(names, seed):
    """Return a scene for each name. Twenty seeds in a row have the same messages, which are slow to build."""
    random = Random(seed // 20)
    return [play_scene(name, host, random, seed) for host, name in enumerate(names)]


def count_mistakes(names, seed):
    """Return how many scenes have each mistake, by the scene's name and the mistake."""
    frames = mix_scenes(scenes := play_scenes(names, seed))
    found = {*list_wrong_annotations(frames, annotate(frames, len(frames))), *list_false_findings(scenes, frames)}
    return Counter((scenes[host].name, mistake) for host, mistake in found)


def count_pairings(first_psns, per_host, seed, count=400):
    """Return how many lossy connections are paired rightly, wrongly and not at all, and their messages.

    They are on InfiniBand, where no UDP port helps. Each begins at one of `first_psns`, and has four messages.
    """
    random, capture = Random(seed), []
    for host, number in product(range(count // per_host), range(per_host)):
        work = [(random.choice(["WRITE", "SEND", "READ"]), random.choice([8, 256, 700])) for _ in range(4)]
        conditions, start = Conditions(drop=0.08, place=random.choice([0, 0.5, 1])), random.randrange(100_000)
        options = {"psn": random.choice(first_psns), "qpns": (100 + number, 1000 - number), "host": host}
        played = Conversation(work, conditions, random.random(), link="infiniband", **options).play()
        capture += [(start + time, packet) for time, packet in played.capture]
    counts = Counter()
    for connection in ibwire.analyze(sorted(capture, key=lambda each: each[0])).connections:
        qpns = [end.qpn for end in connection.ends]
        counts["unpaired" if None in qpns else "right" if sum(qpns) == 1100 else "crossed"] += 1
        counts["messages"] += connection.messages
    return counts


if __name__ == "__main__":
    names = [*SCENES] * 25
    rounds = -(-int(sys.argv[1]) // len(names))
    mistakes = sum((count_mistakes(names, seed) for seed in range(rounds)), Counter())
    sys.stdout.write(f"{rounds * len(names):,} conversations, {rounds * 25:,} of each kind\n")
    sys.stdout.writelines(f"{count:8,}  {name}: {mistake}\n" for (name, mistake), count in sorted(mistakes.items()))
    for name, psns in {"random PSNs": range(2**24), "PSNs within 200": range(200), "PSN 0": [0]}.items():
        seeds = range(-(-int(sys.argv[1]) // 2400))
        counts = sum((count_pairings(psns, (2, 8, 50)[seed % 3], seed) for seed in seeds), Counter())
        sys.stdout.write(f"{400 * len(seeds):,} lossy connections from {name}: {dict(counts)}\n")
