"""`ibwire coverage` counts each opcode, length, pad and syndrome, and shows those that a trace lacks."""

import json
from collections import Counter

import ibwire

from support import PCAPS, needs_program, run
from support.broken_traces import connect, read, send, write
from support.in_process import ibwire_in_process, output_of

OPCODES = PCAPS / "rxe-rc-opcodes.pcap"


def cover(*words):
    return json.loads(output_of("coverage", "--json", *words))


def list_lengths(report):
    names = ("mtu", "operation", "min_length", "max_length")
    return {tuple(map(each.get, names)): each["count"] for each in report["lengths"] if each["count"]}


@needs_program("tshark")
def test_opcodes_and_syndromes_are_counted_as_tshark_counts_them():
    report = cover(path := PCAPS / "rxe-loss.pcap.gz")

    def count(field):
        return Counter(map(int, run("tshark", "-r", path, "-T", "fields", "-e", f"infiniband.{field}").split()))

    assert {each["opcode"]: each["count"] for each in report["opcodes"] if each["count"]} == count("bth.opcode")
    assert {each["syndromes"][0]: each["count"] for each in report["syndromes"] if each["count"]} == count(
        "aeth.syndrome"
    )


def test_each_edge_of_the_mtu_has_its_own_bin_and_a_resend_is_no_second_message(tmp_path):
    connection, sizes = connect(mtu=256), (0, 1, 255, 256, 257, 511, 512, 513)
    packets = [each for size in sizes for each in send(connection, size)]
    packets += [*(long := write(connection, 90_000)), *long, *read(connection, 300)]
    ibwire.write(path := tmp_path / "trace.pcap", packets)
    report = cover(path)
    assert list_lengths(report) == {
        **{(256, "SEND", size, size): 1 for size in sizes},
        (256, "WRITE", 514, None): 1,
        (256, "READ", 258, 510): 1,
    }
    assert [each["count"] for each in report["pads"] if each["operation"] == "SEND"] == [3, 2, 0, 3]
    assert report["unused_mtus"] == [512, 1024, 2048, 4096]
    bins = [each for name in ("opcodes", "lengths", "pads", "syndromes") for each in report[name]]
    assert (report["bins"], report["holes"]) == (len(bins), sum(not each["count"] for each in bins))


def test_files_with_the_same_qps_add_up_and_an_mtu_that_does_not_show_may_be_given(tmp_path):
    for name in ("one", "other"):
        ibwire.write(tmp_path / f"{name}.pcap", send(connect(), 1023))
    assert list_lengths(cover(tmp_path)) == {(None, "SEND", 2, None): 2}
    assert list_lengths(cover(tmp_path, "--mtu", "1024")) == {(1024, "SEND", 1023, 1023): 2}


def test_the_text_shows_a_hole_as_a_dash():
    lines = [line.split() for line in output_of("coverage", OPCODES).splitlines()]
    assert ["RC", "FLUSH", "-"] in lines
    assert ["RC", "Fetch", "and", "Add", "1"] in lines
    assert "no RDMA was found" in output_of("coverage", PCAPS / "pauses.pcap")


def test_the_frames_before_damage_are_counted(tmp_path):
    (path := tmp_path / "cut.pcap").write_bytes(OPCODES.read_bytes()[:-20])
    done = ibwire_in_process("coverage", path, "--json")
    assert json.loads(done.stdout)["frames"] == cover(OPCODES)["frames"] - 1
    assert "cut.pcap" in done.stderr
