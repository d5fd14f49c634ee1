import json
import os
import random
import shlex
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest

import ibwire

from support import PCAPS, ROOT, ibwire_command, needs_program, run
from support.in_process import ibwire_in_process
from support.pages import write_files

PLANTED = Path(__file__).with_name("planted.py")
# What docs/reference/fuzzing.md promises. Where in it a bug turns up moves with every change to the registry.
BUDGET = 20_000


def fuzz(folder, *words):
    return report_of(ibwire_command("fuzz", "--json", "--seed", 1, *words, cwd=folder, timeout=300))


def fuzz_in_process(folder, *words):
    """Only for a run that loads no code of the user's, and forks nothing."""
    with chdir(folder):
        return ibwire_in_process("fuzz", *words)


def write_corpus(folder, *words):
    return report_of(fuzz_in_process(folder, "--json", "--seed", 1, *words))


def report_of(done):
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["failures"])
    return report


def packet_of(failure):
    return ibwire.decode(bytes.fromhex(failure["packets"][0]))


def test_five_planted_bugs_are_found_shrunk_and_replayed(tmp_path):
    report = fuzz(tmp_path, f"--target={PLANTED}:parse", "--allow=RejectedError", f"--cases={BUDGET}")
    found = {failure["place"].split()[0].rstrip(","): failure for failure in report["failures"]}
    assert sorted(found) == ["IndexError", "SIGABRT", "ValueError", "planted.py", "struct.error"]
    assert len(report["failures"]) == 5
    short, underflow, table, loop, abort = (
        packet_of(found[key]) for key in ("struct.error", "ValueError", "IndexError", "planted.py", "SIGABRT")
    )
    assert short.stop.layer == "reth"
    assert (underflow.bth.pad_count, underflow.payload) == (1, b"")
    assert table.aeth.syndrome >> 5 == 3
    assert (loop.bth.psn, found["planted.py"]["kind"]) == (0xFFFFFF, "hang")
    assert abort.bth.reserved2 == 0x40
    for failure in report["failures"]:
        packet = packet_of(failure)
        # All that does not matter is back at its default.
        assert (packet.captured_length <= 62, packet.icrc.status, packet.bth.dest_qp) == (True, "good", 2)
        assert (packet.ipv4.src, packet.ethernet.dst, packet.udp.src_port) == ("192.0.2.1", "02:00:00:00:00:02", 49152)
        again = ibwire_command(*shlex.split(failure["replay"])[1:], "--json", cwd=tmp_path)
        assert [each["place"] for each in json.loads(again.stdout)["failures"]] == [failure["place"]]
    fixed = ibwire_command(
        "fuzz", "--target", f"{PLANTED}:parse_fixed", "--allow=RejectedError", "--replay=ibwire-failures", cwd=tmp_path
    )
    assert (fixed.returncode, fixed.stdout.splitlines()[0][:20]) == (0, "5 cases, no failures")


def test_the_fixed_parser_has_no_failures(tmp_path):
    cases = BUDGET if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 2500
    report = fuzz(tmp_path, "--target", f"{PLANTED}:parse_fixed", "--allow", "RejectedError", "--cases", cases)
    assert (report["cases"], report["failures"], list(tmp_path.iterdir())) == (cases, [], [])
    assert 0 < report["rejected"] < cases


def test_the_same_budget_of_random_bytes_finds_none(tmp_path):
    """Half are given a right Ethernet, IP and UDP opening too, so that only the length and the ICRC stop them."""
    noise, opening = (
        random.Random(1),
        bytes(ibwire.headers.Ethernet() / ibwire.headers.IPv4() / ibwire.headers.UDP())[:38],
    )
    frames = ((opening * (number % 2) + noise.randbytes(200))[: noise.randrange(200)] for number in range(BUDGET))
    ibwire.write(tmp_path / "noise.pcap", map(ibwire.decode, frames))
    done = ibwire_command(
        "fuzz", "--target", f"{PLANTED}:parse", "--allow=RejectedError", "--replay", tmp_path / "noise.pcap"
    )
    assert done.stdout.splitlines()[0] == f"{BUDGET:,} cases, no failures, {BUDGET:,} rejected"


def test_the_scapy_adapter_rediscovers_known_differences(tmp_path):
    write_files((ROOT / "docs/reference/fuzzing.md").read_text(), tmp_path)
    words = [
        "--target",
        "scapy_roce.py:fields",
        "--compare",
        "--cases",
        1500,
        "--mutator",
        "none",
        "--mutator",
        "trailer",
    ]
    found = {failure["place"]: packet_of(failure) for failure in fuzz(tmp_path, *words)["failures"]}
    # It reads an AETH where RD's acknowledgement has its RDETH, and takes the FCS of RoCE v1 for its ICRC.
    assert found["aeth.syndrome"].bth.opcode == 0x51
    assert found["icrc.wire"].grh is not None
    assert found["icrc.wire"].trailer
    assert not [name for name in found if name.startswith("bth.")]


@needs_program("tshark")
def test_a_corpus_repeats_by_seed_and_says_what_is_wrong(tmp_path):
    reports = [
        fuzz(tmp_path, "-o", name, "--cases", 300, "--seed", seed)
        for name, seed in (("a.pcapng", 7), ("b.pcapng", 7), ("c.pcapng", 8), ("folder", 7))
    ]
    a, b, c = ((tmp_path / f"{name}.pcapng").read_bytes() for name in "abc")
    assert a == b != c
    assert [path.read_bytes() for path in sorted((tmp_path / "folder").iterdir())] == [
        f.data for f in ibwire.read(tmp_path / "a.pcapng")
    ]
    comments = run("tshark", "-r", tmp_path / "a.pcapng", "-Tfields", "-eframe.comment").splitlines()
    assert Counter(comment.split()[2].rstrip(":") for comment in comments) == reports[0]["mutators"]


def test_a_timed_run_draws_only_the_chosen_link_opcode_and_mutator(tmp_path):
    report = fuzz(
        tmp_path,
        "-o",
        "a.pcapng",
        "--duration",
        "300ms",
        "--link",
        "native",
        "--opcode",
        "rc_acknowledge",
        "--opcode",
        "0x24",
        "--service",
        "rc",
        "--mutator",
        "boundary",
    )
    assert (report["cases"] > 0, set(report["headers"]), list(report["mutators"])) == (
        True,
        {"lrh", "bth", "aeth"},
        ["boundary"],
    )


def test_packets_from_a_capture_are_mutated_inside_their_tunnel(tmp_path):
    write_corpus(tmp_path, "-o", "a.pcapng", "--from", PCAPS / "mirror.pcap", "--cases", 400)
    frames = list(ibwire.read(tmp_path / "a.pcapng"))
    untouched = [frame for frame in frames if ", none:" in frame.comment]
    assert {(frame["erspan2.session"], frame["icrc.status"]) for frame in untouched} == {(7, "good")}
    assert len({frame.comment.split()[2] for frame in frames}) > 15


PROGRAM = """
size=$(cat "${1:--}" | wc -c)
case $size in 58) kill -SEGV $$;; 62) echo "bad size $size" >&2; exit 3;; 74) sleep 60;; *) exit 1;; esac
"""


@pytest.mark.parametrize("given_as", ["", "{}"])
def test_a_programs_crash_exit_and_hang_are_reported(tmp_path, given_as):
    (tmp_path / "parser.sh").write_text(PROGRAM)
    words = ["--link", "roce-v2", "--mutator", "none", "--opcode=17", "--opcode=12", "--opcode=0x80", "--cases", 12]
    report = fuzz(tmp_path, "--run", f"sh parser.sh {given_as}", "--allow", 1, "--timeout", "300ms", *words)
    assert {("crash", "SIGSEGV"), ("exit", "status 3: bad size #"), ("hang", "")} == {
        (each["kind"], each["place"]) for each in report["failures"]
    }
    assert {path.suffix for path in (tmp_path / "ibwire-failures").iterdir()} == {".bin", ".pcapng"}


@needs_program("gcc")
def test_a_sanitizer_report_is_a_failure_whatever_the_status(tmp_path):
    source = (
        "#include <stdio.h>\nint main(void) { int n = 0; while (getchar() >= 0) n++; return (1 << (n - 28)) != 0; }"
    )
    run("gcc", "-fsanitize=undefined", "-xc", "-", "-o", tmp_path / "parser", input=source)
    words = ["--link", "roce-v2", "--opcode", 17, "--mutator", "none", "--cases", 3]
    (failure,) = fuzz(tmp_path, "--run", "./parser", "--allow", 1, *words)["failures"]
    assert "shift exponent 34" in failure["detail"]


@pytest.mark.parametrize("name", ["folder", "a.pcapng"])
@pytest.mark.parametrize("kind", [[], ["--conversations"]])
def test_a_corpus_replays(tmp_path, name, kind):
    write_corpus(tmp_path, "-o", name, "--cases", 5, *kind)
    assert fuzz(tmp_path, "--target", "builtins:len", "--replay", name, *kind)["cases"] == 5


def test_a_programs_json_fields_are_compared(tmp_path):
    command = """echo '{"infiniband.bth.psn": "0x0", "aeth.msn": null, "bth.opcode": "RC_SEND_ONLY"}'"""
    report = fuzz(tmp_path, "--run", command, "--compare", "--opcode=4", "--mutator=none", "--cases", 20)
    assert [(each["place"], packet_of(each).bth.psn) for each in report["failures"]] == [("infiniband.bth.psn", 1)]


def test_a_failing_conversation_is_shrunk_and_replayed(tmp_path):
    (tmp_path / "tracker.py").write_text(
        "def feed(frames):\n    assert len(set(frames)) == len(frames), 'seen twice'\n"
    )
    (failure,) = fuzz(
        tmp_path, "--target", "tracker:feed", "--conversations", "--mutator=duplicate", "--mutator=drop", "--cases", 20
    )["failures"]
    assert (failure["mutator"], len(failure["packets"]) <= 3) == ("duplicate", True)
    assert ibwire_command(*shlex.split(failure["replay"])[1:], cwd=tmp_path).returncode == 1


def test_a_stateful_failure_is_marked_as_not_repeating(tmp_path):
    (tmp_path / "leak.py").write_text("seen = []\ndef feed(frame):\n    seen.append(frame)\n    assert len(seen) < 9\n")
    (failure,) = fuzz(tmp_path, "--target", "leak.py:feed", "--cases", 12)["failures"]
    assert not failure["repeats"]


def test_a_users_header_is_fuzzed_too(tmp_path):
    write_files((ROOT / "docs/reference/plugins.md").read_text(), tmp_path)
    report = fuzz(tmp_path, "--plugin", "acme.py", "-o", "a.pcapng", "--opcode", "ACME_PROBE", "--cases", 600)
    comments = " ".join(frame.comment for frame in ibwire.read(tmp_path / "a.pcapng"))
    assert (report["headers"]["acme"] > 300, "it has no Acme" in comments, "acme." in comments) == (True, True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "choose one"),
        ("-o a.pcap", "comments"),
        (f"-o {PCAPS}", "new or empty"),
        ("-o a --mutator cutt", "did you mean cut"),
        ("-o a --link token-ring", "no link"),
        ("-o a --service XY", "no service is called 'XY'"),
        ("-o a --opcode 0x18", "no defined opcode"),
        ("-o a --link native --mutator ip-options", "none of the mutators"),
        ("-o a --conversations --service RD", "a conversation is on"),
        (f"-o a --from {PCAPS}/README.md", "README.md"),
        ("--target missing.py:parse", "cannot load"),
        (f"--target {PLANTED}:nothing", "no function"),
        (f"--target {PLANTED}:parse --allow 1", "exception's name"),
        ("--target builtins:len --compare", "dict of fields"),
        (f"--target {PLANTED}:skip_to", "one argument"),
        ("--target ast:walk", "generator"),
        (f"--target {PLANTED}:parse --failures {PLANTED}", "cannot save"),
        ("-o a --duration nan", "not a time"),
        ("--run ./missing", "cannot run"),
    ],
)
def test_wrong_usage_exits_2_with_a_message_and_writes_nothing(tmp_path, words, message):
    if words.startswith("-o"):
        done = fuzz_in_process(tmp_path, *words.split())
    else:
        done = ibwire_command("fuzz", *words.split(), cwd=tmp_path)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr, list(tmp_path.iterdir())) == (
        2,
        True,
        False,
        [],
    )


def test_failures_whose_names_would_be_the_same_are_all_saved(tmp_path):
    # Two messages that differ only past the length of a file's name.
    script = f"echo {'x' * 120} $(($(wc -c) > 80)) | tr 01 ab >&2; exit 1"
    words = ["--run", shlex.join(["sh", "-c", script]), "--mutator", "none", "--cases", 30]
    for _ in range(2):
        failures = fuzz(tmp_path, *words)["failures"]
        saved = [shlex.split(each["replay"])[-1] for each in failures]
        assert len(set(saved)) == len(list(tmp_path.glob("ibwire-failures/*.pcapng"))) == 2
    for failure, path in zip(failures, saved, strict=True):
        assert [bytes(frame.packet).hex() for frame in ibwire.read(tmp_path / path)] == failure["packets"]


def test_a_folder_is_replayed_whole_and_a_saved_failure_once(tmp_path):
    packet = next(iter(ibwire.read(PCAPS / "rxe-rnr-nak.pcap"))).packet
    for name in ("saved.pcapng", "plain.pcap", "packed.pcap.gz"):
        ibwire.write(tmp_path / name, [packet])
    for name in ("saved.bin", "bare.bin"):
        (tmp_path / name).write_bytes(bytes(packet))
    assert fuzz(tmp_path, "--run", "true", "--replay", ".")["cases"] == 4


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        (["--run", "false", "--allow", 1, "--compare"], "nothing compared, 3 rejected"),
        (["--run", "true", "--compare"], "nothing compared"),
        (["--run", "printf '{ }'", "--compare"], "nothing compared"),
        (["--run", "true"], "no failures"),
    ],
)
def test_a_run_that_compared_nothing_is_not_called_free_of_failures(words, verdict, tmp_path):
    done = ibwire_command("fuzz", "--seed", 1, "--cases", 3, *words, cwd=tmp_path)
    assert done.stdout.splitlines()[0] == f"seed 1: 3 cases, {verdict}"
