import json

import pytest

import ibwire
from ibwire.units import parse_distance, parse_duration, parse_share, parse_size

from support import needs_program, run
from support.in_process import ibwire_in_process

# Wireshark's guesses at what a payload is.
NO_GUESSES = [f"--disable-protocol={each}" for each in ("rpcordma", "smb_direct", "iser", "nvme-rdma", "smc", "lnet")]


def simulate(*words):
    return ibwire_in_process("simulate", *words)


def check_starvation(measured, report):
    (worst, other), (lane, *_) = measured["lanes"], report.links.credits
    assert (lane.port, lane.vl, lane.blocks_over, lane.gaps, other["starved_ns"]) == (0, worst["vl"], 0, 0, 0)
    assert lane.starved_ns == pytest.approx(worst["starved_ns"], rel=0.005)
    return {"credit.starved"}


def check_pauses(measured, report):
    (logged, other), (found,) = measured["priorities"], report.links.pauses
    assert (found.priority, found.frames, found.resumes) == (logged["priority"], logged["pauses"], logged["resumes"])
    # Each pause was resumed, which times it on any link that is slow enough.
    assert (found.most_paused_ns, other["pauses"]) == (pytest.approx(logged["paused_ns"], rel=0.005), 0)
    assert report.links.lossless == (3, 4)
    return {"pause.time"}


def check_marks(measured, report):
    logged = [(row["marked_packets"], row["cnps"]) for row in measured["rates"]]
    by_address = sorted(report.connections, key=lambda each: each.ends[0].address)
    assert [(each.ends[0].ecn_marked, each.ends[0].cnps_received) for each in by_address] == logged
    assert min(map(min, logged)) > 0
    return set()


def check_reservations(measured, report):
    assert {each.starved_ns for each in report.links.credits} == {0}
    assert measured["reservations"][0]["granted"] > 100
    return set()


@needs_program("tshark")
@pytest.mark.parametrize(
    ("scenario", "check_agreement"),
    [("credits", check_starvation), ("pfc", check_pauses), ("ecn", check_marks), ("reservation", check_reservations)],
)
def test_with_no_other_argument_the_capture_is_valid_and_shows_what_the_model_logged(
    scenario, check_agreement, tmp_path
):
    path = tmp_path / "out.pcapng"
    measured = json.loads(simulate(scenario, "-o", path, "--json").stdout)
    checked = ibwire.check(path)
    assert (checked.frames, checked.findings) == (measured["frames"], ())

    lines = run("tshark", *NO_GUESSES, "-r", path, "-Tfields", "-einfiniband_link.fccl", "-e_ws.malformed").splitlines()
    limits, malformed = zip(*(line.split("\t") for line in lines), strict=True)
    assert (len(lines), set(malformed)) == (measured["frames"], {""})
    assert sum(map(bool, limits)) == checked.lpcrc.good
    assert bool(checked.lpcrc.good) == (scenario in ("credits", "reservation"))

    report = ibwire.analyze(path)
    assert {each.code for each in report.findings if each.severity != "info"} == check_agreement(measured, report)


@pytest.mark.parametrize(
    "words",
    [
        "credits --corrupt 5%",
        "pfc --lose-resumes 0.5",
        "ecn --load 0.9",
        "reservation --nodes 4 --channels 1 --load 0.9",
    ],
)
def test_a_seed_repeats_a_run_whether_or_not_it_is_captured(words, tmp_path):
    def once(seed, *output):
        done = simulate(*words.split(), "--duration", "50us", "--seed", seed, "--json", *output)
        return json.loads(done.stdout) | {"frames": None}

    paths = [tmp_path / f"{name}.pcapng" for name in "abc"]
    first, again, _ = (once(seed, "-o", path) for seed, path in zip((7, 7, 8), paths, strict=True))
    assert first == again == once(7)
    assert paths[0].read_bytes() == paths[1].read_bytes() != paths[2].read_bytes()


def test_a_gateways_capture_is_pcapng_where_its_name_does_not_say(tmp_path):
    assert simulate("gateway", "--duration", "1s", "--fault", "none", "-o", tmp_path / "out").returncode == 0
    assert {frame.packet.link for frame in ibwire.read(tmp_path / "out")} == {"ethernet", "infiniband"}


def test_rates_and_distances_take_effect():
    done = simulate("pfc", "--link-rate", "400G", "--distance", "0.2 km", "--duration", "5us", "--json")
    assert json.loads(done.stdout)["trunk"][0]["bytes_in_flight"] == 100_000
    # The buffer does not cover the round trip: 16 KB in 20 µs.
    words = "credits --senders 1 --load 100% --drain 1 --distance 2km --buffer 16KB --mtu 1024 --json"
    assert json.loads(simulate(*words.split()).stdout)["senders"][0]["goodput"] == pytest.approx(6.1e9, rel=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("credits --vls 16", "--vls: '16' is not between 1 and 15"),
        ("credits --sl-to-vl 0,5", "--sl-to-vl names VL 5, but --vls is 2"),
        ("credits --buffer 1KB", "--buffer must hold a packet, which takes 4,160 bytes"),
        ("credits --duration 5", "'5' is not a time; write it like 500us or 2ms"),
        ("credits --load 45", "'45' is not between 0.1% and 100%"),
        ("credits --stall 1ms --stall-at 2ms", "--stall-at is past the end of --duration"),
        ("credits --duration 1s --link-rate 800G --senders 64", "past the limit of 50,000,000"),
        ("credits --link-rate 3.2T --senders 64 --vls 15 --load 0.1% --duration 1s", "past the limit of 50,000,000"),
        ("reservation --distance 25km", "raise --cells or --cell-cycles"),
        ("pfc --xon 1MB", "--xon is above --xoff"),
        ("pfc --mtu 1500", "'1500' is not one of 256, 512, 1024, 2048, 4096"),
        ("ecn --priorities 6", "reserved for CNPs"),
        ("ecn --kmin 1MB", "--kmin is above --kmax"),
        ("reservation --nodes 20", "--nodes must be a square, such as 16 or 25"),
        ("compare --nodes 576 --clusters 8", "4,608 hosts, past the limit of 2,048"),
        ("credits -o - --json", "-o - needs standard output"),
        ("credits -o same --html same", "-o and --html both name same"),
        ("credits -o nowhere/out.pcapng", "nowhere/out.pcapng: cannot write"),
        ("credits -o out.pcapng --html nowhere/out.html", "nowhere/out.html: cannot write"),
        ("gateway -o out.pcap", "out.pcap: pcap cannot hold both Ethernet and InfiniBand"),
        ("gateway -o OUT.PCAP.gz", "OUT.PCAP.gz: pcap cannot hold both"),
        ("storm", "no scenario is called 'storm'"),
    ],
)
def test_what_cannot_be_run_is_refused_and_leaves_no_file(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = simulate(*words.split())
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr


@pytest.mark.parametrize(
    ("parse", "value", "texts"),
    [
        (parse_duration, 1500, ["1.5us", "1.5 µs", "1.5\u00a0\u03bcs", "1500NS", " 1.5e-3ms ", ".0015ms"]),
        (parse_duration, 0, ["0", "0ms"]),
        (parse_duration, 1800 * 10**9, ["30m", "30 min", "0.5h"]),
        (parse_size, 65536, ["65536", "64KB", "64k", "64 KiB", "0.0625MB", "65536 B"]),
        (parse_distance, 2500, ["2500", "2500 m", "2.5km"]),
        (parse_share, 0.4, ["40%", "40 %", "0.4", ".4"]),
    ],
)
def test_quantities_as_people_type_them(parse, value, texts):
    assert [parse(text) for text in texts] == [value] * len(texts)
    for wrong in ("", "-1", "1,5", "1e999", "nan", "3 furlongs", "\u0661"):
        with pytest.raises(ValueError, match="write it like"):
            parse(wrong)
