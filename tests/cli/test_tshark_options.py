"""tshark's options on `dissect`, against tshark."""

import json
import re

import pytest

import ibwire

from support import NO_GUESSING, PCAPS, ibwire_command, needs_program, run
from support.packets import write_only

RNR, LOSS = PCAPS / "rxe-rnr-nak.pcap", PCAPS / "rxe-loss.pcap.gz"


def both(*words):
    done = ibwire_command("dissect", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout, run("tshark", *NO_GUESSING, *words)


def flatten(layers, path=""):
    """The values of the fields, by their paths."""
    found = {}
    for name, value in layers.items():
        found |= flatten(value, f"{path}{name}/") if isinstance(value, dict) else {path + name: value}
    return found


@needs_program("tshark")
@pytest.mark.parametrize("layout", ["json", "ek"])
def test_json_of_chosen_fields_is_tsharks(layout):
    ours, theirs = both("-r", RNR, "-T", layout, "-e", "ip.addr", "-e", "infiniband.aeth.msn", "-e", "frame.number")
    load = json.loads if layout == "json" else lambda text: list(map(json.loads, text.splitlines()))
    assert load(ours) == load(theirs)


@needs_program("tshark")
def test_json_of_all_fields_has_tsharks_paths_and_values():
    ours = json.loads(ibwire_command("dissect", RNR, "-T", "json").stdout)
    theirs = json.loads(run("tshark", *NO_GUESSING, "-r", RNR, "-T", "json", "--no-duplicate-keys"))
    for one, other in zip(ours, theirs, strict=True):
        layers = one["_source"]["layers"]
        own, known = flatten(layers), flatten(other["_source"]["layers"])
        shared = own.keys() & known.keys()
        assert {name: own[name] for name in shared} == {name: known[name] for name in shared}
        assert {"frame/frame.time", "eth/eth.src", "ip/ip.src", "udp/udp.dstport"} <= shared
        names = {path.rpartition("/")[2] for path in own}
        assert {path for path in known if "infiniband." in path and path.rpartition("/")[2] in names} <= shared


@needs_program("tshark")
def test_ek_of_all_fields_has_tsharks_keys_and_values():
    ours, theirs = (list(map(json.loads, each.splitlines())) for each in both("-r", RNR, "-T", "ek", "-c", "1"))
    assert (ours[0], ours[1]["timestamp"]) == (theirs[0], theirs[1]["timestamp"])
    own, known = flatten(ours[1]["layers"]), flatten(theirs[1]["layers"])
    shared = own.keys() & known.keys() - {"eth/eth_eth_addr"}
    assert {name: own[name] for name in shared} == {name: known[name] for name in shared}
    assert {"frame/frame_frame_time", "infiniband/infiniband_infiniband_bth_a", "data/data_data_len"} <= shared


def test_json_is_whole_when_no_frame_matches():
    assert json.loads(ibwire_command("dissect", RNR, "-T", "json", "-Y", "arp.operation == 9").stdout) == []


@needs_program("tshark")
@pytest.mark.parametrize("kind", ["r", "d", "dd", "e", "a", "ad", "adoy", "u", "ud", "udoy"])
def test_times_are_tsharks(kind, monkeypatch, tmp_path):
    monkeypatch.setenv("TZ", "America/St_Johns")
    # Long enough to be listed by tables too.
    times = [1_800_000_000 * 10**9 + 1_234_567 * at**2 for at in range(4200)]
    ibwire.write(path := tmp_path / "timed.pcap", [(time, packet) for packet in [write_only()] for time in times])
    ours, theirs = both("-n", "-r", path, "-t", kind, "-Y", "frame.number in {2, 5, 6, 4000, 4002, 4100, 4200}")
    ours, theirs = (re.findall(r"(?m)^ *(.*?) +192\.", each) for each in (ours, theirs))
    assert [each.split() for each in ours] == [each.split() for each in theirs] != []


@needs_program("tshark")
def test_w_writes_what_tshark_writes(tmp_path):
    words = "-r", LOSS, "-Y", "infiniband.aeth", "-c", "200", "-w"
    assert ibwire_command("dissect", *words, tmp_path / "ours.pcapng").stdout == ""
    # With a filter, tshark's -c counts what it writes.
    run("tshark", *words[:3], f"{words[3]} && frame.number <= 200", "-w", tmp_path / "theirs.pcapng")
    ours, theirs = (
        [(each.time_ns, each.data) for each in ibwire.read(tmp_path / f"{name}.pcapng")] for name in ("ours", "theirs")
    )
    assert ours == theirs != []
    listed = ibwire_command("dissect", "-P", "-l", "-F", "pcap", *words, tmp_path / "out").stdout
    assert listed == ibwire_command("dissect", *words[:-1]).stdout
    assert (tmp_path / "out").read_bytes()[:4] != (tmp_path / "ours.pcapng").read_bytes()[:4]


def test_w_never_replaces_its_input(tmp_path):
    (path := tmp_path / "in.pcap").write_bytes(RNR.read_bytes())
    assert "it is also the input" in ibwire_command("dissect", path, "-w", path).stderr
    assert path.read_bytes() == RNR.read_bytes()


def test_w_before_a_glob_replaces_no_capture(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.pcap").write_bytes(RNR.read_bytes())
    assert "would replace a capture" in ibwire_command("dissect", "-c", "1", "-w", *sorted(tmp_path.iterdir())).stderr
    assert (tmp_path / "a.pcap").read_bytes() == RNR.read_bytes()


def test_o_shows_the_fields_of_some_protocols():
    def list_groups(protocols):
        return set(
            re.findall(r"(?m)^    (\w+)\.\w+ ", ibwire_command("dissect", RNR, "-c", "2", "-O", protocols).stdout)
        )

    assert list_groups("infiniband") == {"bth", "aeth"}
    assert list_groups("ip,aeth") == {"ipv4", "aeth"}


@pytest.mark.parametrize(
    "rule", ["udp.port==5000,infiniband", "udp.port==4999-5001,infiniband", "udp.port==4999:2,roce"]
)
def test_d_reads_another_port_as_roce(rule, tmp_path):
    ibwire.write(path := tmp_path / "other.pcap", write_only().replace({"udp.dst_port": 5000}, icrc=0))
    assert ["WRITE" in ibwire_command("dissect", path, *words).stdout for words in ([], ["-d", rule])] == [False, True]


def test_expert_lists_the_findings_with_their_frames():
    frames = len(list(ibwire.read(LOSS, filter="finding.code == loss.nak")))
    assert re.search(
        rf"Warns \({frames}\)\n=+\n.*\n +{frames} +loss.nak  Packets",
        ibwire_command("dissect", LOSS, "-qz", "expert").stdout,
    )
    for table in ("expert,error", "expert,note,frame.number < 5"):
        assert ibwire_command("dissect", LOSS, "-qz", table).stdout == ""


def test_tables_follow_the_listing_even_on_a_pipe():
    done = ibwire_command("dissect", "-", "-c", "3", "-z", "io,stat,0,bth.opcode in {4, 5}", input=RNR.read_bytes())
    assert re.search(r"(?s)^    1 .*\n    3 [^\n]*\n\n=.*<> [\d.]+ \| +2 \|", done.stdout.decode())


@needs_program("tshark")
def test_each_option_of_tshark_works_or_names_what_to_use():
    from click.testing import CliRunner

    from ibwire.cli.dissect import dissect

    known = {name for each in dissect.params for name in each.opts} | {"-h"}
    for option in set(re.findall(r"(?m)^  (--[a-z-]+|-\w)", run("tshark", "-h"))) - known:
        assert f"ibwire lacks tshark's {option}; " in CliRunner().invoke(dissect, [option, "x"]).output


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["-T", "pdml"], "use -T json"),
        (["-z", "endpoints,ip"], "`ibwire stats` has other tables"),
        (["-z", "io,stat,1,AVG(frame.len)frame.len"], "frames and bytes only"),
        (["-z", "io,stat,0.000000001"], "the limit is 1,000,000"),
        (["-d", "tcp.port==80,http"], "udp.port==4792,infiniband"),
        (["-O", "infinband"], "did you mean infiniband?"),
        (["infiniband.aeth"], "a filter after -Y"),
        (["-w", "-", "-P"], "nothing can be printed"),
    ],
)
def test_a_mistake_names_its_remedy(words, text):
    done = ibwire_command("dissect", "-r", RNR, *words)
    assert (done.returncode, text in done.stderr) == (2, True), done.stderr
