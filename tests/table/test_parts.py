"""A capture that is read in parts, by several readers in turn, gives what one reader does."""

import gzip
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.file_sets import find_input_files, find_tap_files
from ibwire.capture.reader import read_content, read_records
from ibwire.capture.writer import write_records
from ibwire.headers import BTH, UDP, Ethernet, IPv4
from ibwire.table import parts
from ibwire.table.parts import PartReader, Plan, Ring, divide

from support import PCAPS, SHARED
from support.rings import describe_reading, mixture, split

RECORDS = mixture()


class Pipe(deque):
    send, recv = deque.append, deque.popleft

    def poll(self):
        return False  # as if the turn were long in coming


def read_in_parts(files, tap, *, numbered, readers=3, between=lambda at: None):
    """Do what the pool does, in this process. It reads all the taps when it is asked for the first."""
    if tap != files.taps[0]:
        return
    with tempfile.TemporaryDirectory() as scratch:
        plan, pipes = (
            Plan(files.inputs, divide(files.inputs), (), None, numbered, scratch),
            [Pipe() for _ in range(readers)],
        )
        ring = [PartReader(Ring(at, readers, pipes[at - 1], pipes[at]), plan) for at in range(readers)]
        try:
            for at in range(len(plan.parts)):
                between(at)
                yield from ring[at % readers].read(at)
                ring[at % readers].progress.add_to(files, 0)
                assert not list(Path(scratch).iterdir())
        finally:
            for each in ring:
                each.close()


def compare(inputs, part_size, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_SIZE", part_size)
        patch.setattr(parts, "SMALL_FILE_SIZE", part_size // 4)
        patch.setattr(parts, "_OVERLAP", 300)
        assert len(divide(inputs)) > 1
        found = describe_reading(inputs, read_in_parts, **options)
    assert found == describe_reading(inputs, **options)
    return found


CAPTURES = [
    *(PCAPS / f"{name}.pcap" for name in ("native", "rxe-rping-vlan")),
    *(PCAPS / f"rxe-{name}.pcap.gz" for name in ("iser", "nfs4", "nvme-errors", "srp")),
    *sorted(SHARED.glob("public/*.pcap*")),
]


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.name)
def test_real_captures(capture, tmp_path):
    size = (path := tmp_path / "plain").write_bytes(b"".join(read_content(capture)))
    rows, (file,), _ = compare(find_input_files(path), size // 5)
    assert len(rows) == file.frames


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The bytes of a pcap; of a pcapng with comments, drops and late interfaces; and of both, joined with `cat`."""
    folder, records = tmp_path_factory.mktemp("contents"), RECORDS[330:420]
    write_records(folder / "a.pcap", records)
    odd = (
        r._replace(interface=at // 40, drops=at % 7 == 0, comment="x" if at % 9 else None)
        for at, r in enumerate(records)
    )
    write_records(folder / "b.pcapng", odd)
    pcap, pcapng = (each.read_bytes() for each in sorted(folder.iterdir()))
    return [pcap, pcapng, pcap + pcapng + pcap]


@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(0, 2), st.integers(2, 9), st.floats(0, 1), st.sampled_from([b"", b"\xff" * 40, bytes(40), None]))
def test_damage_anywhere(contents, kind, count, where, damage):
    data = contents[kind]
    at = 100 + int(where * (len(data) - 100))
    data = data[:at] if damage is None else data[:at] + damage + data[at + len(damage) :]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "x")).write_bytes(data)
        compare(find_input_files(path), len(data) // count)


def test_a_payload_that_looks_like_records_is_not_read_as_them(contents, tmp_path):
    inner = Ethernet() / IPv4() / UDP(dst_port=9) / contents[0][24:][:30_000]
    ibwire.write(path := tmp_path / "x.pcap", [inner] * 3)
    assert len(compare(find_input_files(path), 4000)[0]) == 3


def test_a_port_that_one_range_proves_holds_in_the_later_ones_of_its_file(tmp_path):
    good = Ethernet() / IPv4() / UDP(dst_port=5000) / BTH(psn=7) / bytes(100)
    bad = ibwire.decode(ibwire.encode(good, icrc=1))
    ibwire.write(tmp_path / "a.pcap", [good, *[bad] * 40])
    ibwire.write(tmp_path / "b.pcap", [(10**9, bad)] * 20)
    assert [psn for *_, psn, _ in compare(find_input_files(tmp_path), 2000)[0]] == [7] * 41 + [None] * 20


@pytest.mark.parametrize("numbered", [False, True])
def test_taps_of_files_in_every_format_with_storage_across_them(tmp_path, numbered):
    storage = list(read_records(PCAPS / "rxe-nvme-load.pcap.gz"))[200:500]
    taps = {
        "a": split(RECORDS, tmp_path / "a", [1, 3, 200, 200, 360]),
        "b": split(storage, tmp_path / "b", [1, 90, 200]),
    }
    taps["a"][2].write_bytes(taps["a"][2].read_bytes()[:-500])
    (tmp_path / "a/zero.pcap").write_bytes(bytes(100_000))
    rows, _, damage = compare(find_tap_files({tap: tmp_path / tap for tap in taps}), 8000, numbered=numbered)
    assert (len(damage), any("nvme" in protocols for *_, protocols, _, _ in rows)) == (2, True)


def read_while_changing(path, content, change, before_part):
    size = path.write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_SIZE", size // 4)
        read = partial(read_in_parts, between=lambda at: at == before_part and change())
        return describe_reading(find_input_files(path), read)


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_a_file_that_shrinks_or_grows_is_read_to_its_new_end(contents, tmp_path, share):
    path, changed = tmp_path / "x", (contents[0] + contents[0][24:])[: int(share * len(contents[0]))]
    found = read_while_changing(path, contents[0], lambda: path.write_bytes(changed), 1)
    assert found == describe_reading(find_input_files(path))


def test_a_file_that_goes_away_keeps_the_frames_that_were_read(contents, tmp_path):
    rows, (file,), _ = read_while_changing(path := tmp_path / "x", contents[0], path.unlink, 1)
    assert (file.frames, file.error) == (len(rows), f"{path}: cannot read: No such file or directory")
    assert rows


def test_a_file_that_is_compressed_meanwhile_is_not_read_by_ranges(contents, tmp_path):
    path = tmp_path / "x"
    _, (file,), _ = read_while_changing(path, contents[0], lambda: path.write_bytes(gzip.compress(contents[0])), 0)
    assert file.error == f"{path}: it changed while it was being read"
