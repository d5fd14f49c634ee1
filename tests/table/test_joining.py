"""Small files that share a table give what they give one by one."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.file_sets import FileSet, find_input_files
from ibwire.capture.reader import read_records
from ibwire.capture.writer import write_records
from ibwire.headers import BTH, UDP, Ethernet, IPv4
from ibwire.table import joining
from ibwire.table.joining import list_files, read_files

from support import PCAPS
from support.in_process import ibwire_in_process
from support.rings import describe_reading, mixture, split

RECORDS = mixture()


def compare(source, **options):
    found = describe_reading(inputs := find_input_files(source), read_files, **options)
    assert found == describe_reading(inputs, **options)
    return found


def count_files_by_table(folder):
    return [len(list_files(table)[0]) for table in read_files(FileSet(find_input_files(folder), on_damage=id))]


@pytest.mark.parametrize("suffix", [".pcap", ".pcapng", ".pcap.gz"])
def test_small_files_share_tables_up_to_a_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(joining, "_MAX_FILES", 8)
    split(RECORDS[:100], tmp_path, range(10, 100, 10), [suffix])
    assert count_files_by_table(tmp_path) == [8, 2]
    compare(tmp_path)


@settings(max_examples=settings.default.max_examples // 3)
@given(
    st.lists(st.integers(0, 60), min_size=2, max_size=6),
    st.lists(st.sampled_from([".pcap", ".pcap", ".pcapng", ".pcap.gz"]), min_size=1, max_size=3),
    st.sampled_from(["none", "cut", "junk", "cat"]),
    st.booleans(),
)
def test_any_formats_with_one_odd_file(cuts, suffixes, oddity, numbered):
    records = [
        each._replace(drops=at % 7 == 0, comment=None if at % 5 else "x") for at, each in enumerate(RECORDS[:60])
    ]
    with tempfile.TemporaryDirectory() as folder:
        odd = split(records, Path(folder), cuts, suffixes)[cuts[0] % len(cuts)]
        data = odd.read_bytes()
        odd.write_bytes({"none": data, "cut": data[:-7], "junk": data + b"\xff" * 40, "cat": data * 2}[oddity])
        compare(folder, numbered=numbered)


def test_a_cut_record_does_not_take_in_the_next_file(tmp_path):
    # The last record of the second lacks as many bytes as the third has.
    paths = split(
        [RECORDS[0]._replace(data=bytes(size), time_ns=size) for size in (60, 200, 61, 62)],
        tmp_path,
        [1, 2, 3],
        [".pcap"],
    )
    write_records(paths[2], [RECORDS[0]._replace(data=bytes(64), time_ns=300)])
    paths[1].write_bytes(paths[1].read_bytes()[: -16 - 64])
    assert sorted(each.frames for each in compare(tmp_path)[1]) == [0, 1, 1, 1]


@pytest.mark.parametrize("name", ["native.pcap", "rxe-nvme-load.pcap.gz"])
def test_drops_in_erf_records_and_storage_across_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr(joining, "_MAX_FILES", 2)
    records = [each._replace(drops=at == 9) for at, each in enumerate(list(read_records(PCAPS / name))[-300:])]
    split(records, tmp_path, [1, 2, 4, 6, 8, 12], [".pcap"])
    rows, files, _ = compare(tmp_path)
    assert any(each.dropped for each in files) if name == "native.pcap" else "nvme" in str(rows)


def test_a_detected_port_holds_in_its_own_file_alone(tmp_path):
    good = Ethernet() / IPv4() / UDP(dst_port=5000) / BTH(psn=7) / bytes(100)
    ibwire.write(tmp_path / "a.pcap", [good])
    ibwire.write(tmp_path / "b.pcap", [(10**9, ibwire.decode(ibwire.encode(good, icrc=1)))])
    assert [psn for *_, psn, _ in compare(tmp_path)[0]] == [7, None]


def test_a_file_that_is_large_once_decompressed_is_read_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "SMALL_FILE_SIZE", 10_000)
    records = [each._replace(data=bytes(1000)) for each in RECORDS[:44]]
    split(records, tmp_path, [1, 2, 42, 43], [".pcap.gz"])
    first, *between, last = count_files_by_table(tmp_path)
    assert (first, set(between), last) == (2, {1}, 2)


def test_filters_know_each_frames_file_and_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = split(RECORDS[:30], Path("ring"), [10, 20], [".pcap"])
    text = f'frame.number == 2 && frame.file != "{paths[1]}"'
    done = ibwire_in_process("export", "ring", "-o", "-", "-Y", text, "-e", "frame.file", "-e", "frame.number")
    assert done.stdout.split()[1:] == [f"{paths[0]},2", f"{paths[2]},2"]
    (table,) = read_files(FileSet(find_input_files("ring")), numbered=False)
    assert (table.frame(21)["frame.file"], table.frame(21).number) == (str(paths[2]), 2)


def test_a_file_is_read_once_whatever_links_lead_to_it(tmp_path):
    (path,) = split(RECORDS[:3], tmp_path / "ring", [])
    (tmp_path / "folder").symlink_to(path.parent)
    (tmp_path / "file.pcap").symlink_to(path)
    assert len(find_input_files([path, tmp_path / "folder", tmp_path / "file.pcap"])) == 1
