"""The keys of all the JSON that ibwire prints, gathered from real runs."""

import json
import os
import re
import shlex
import shutil
from collections import defaultdict
from contextlib import chdir
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from released import HERE

from support import PCAPS, ibwire_command
from support.in_process import ibwire_in_process

# They run in order, in one folder that has `pcaps/`, `capture.pcapng` and `parser.py`. A key is pinned only if a run
# prints it, so add a run that fills each new list. One without --json prepares a file for those after it.
RUNS = [
    "dissect --json capture.pcapng",
    "dissect -2 --json pcaps/rxe-loss.pcap.gz",
    "decode --json 010d521bf9c9",
    "decode --json 0200000000020200000000010800450000",
    "fields --json bth",
    "check --json capture.pcapng",
    "coverage --json capture.pcapng",
    "analyze --json capture.pcapng --link-rate 100G",
    "analyze --json capture.pcapng --connection 192.0.2.1",
    "analyze --json pcaps/rxe-allreduce-late.pcap.gz",
    "analyze --json pcaps/rxe-nvme-errors.pcap.gz",
    "watch - --json --save saved < pcaps/rxe-loss.pcap.gz",
    "rewrite pcaps/rxe-loss.pcap.gz thinned.pcap -Y 'frame.number != 34'",
    "analyze --json --tap a=pcaps/rxe-loss.pcap.gz --tap b=thinned.pcap",
    "diff --json pcaps/rxe-remote-access-error.pcap pcaps/rxe-injected-faults.pcap",
    "diff --json pcaps/rxe-rping-ipv4.pcap pcaps/rxe-rping-vlan.pcap --ignore run",
    "topology --json pcaps/ibsim-irregular-sweep.pcap.gz",
    "topology --json pcaps/ibsim-irregular-sweep.pcap.gz --route 2 20",
    "fuzz --json --target parser.py:parse --seed 1 --cases 1 --mutator none --opcode RC_ACKNOWLEDGE",
    "simulate credits --json --duration 20us --stall 10us --stall-at 1us --buffer 9KB -o credits.pcapng",
    "analyze --json credits.pcapng",
    "simulate pfc --json --duration 20us",
    "simulate ecn --json --duration 20us",
    "simulate reservation --json --nodes 4 --channels 1 --duration 10us --traffic transient",
    "simulate compare --json --nodes 4 --channels 1 --duration 4us --sweep-duration 2us --sweep-loads 30% --jobs 1",
    "simulate gateway --json --hosts 2 --duration 3s --fault 2s:fail:gw1/ib1 --fault 2.2s:fail:gw1 -o gateway.pcapng",
    "analyze --json gateway.pcapng",
    "rewrite gateway.pcapng unanswered.pcapng -Y 'not arp.opcode == 2'",
    "analyze --json unanswered.pcapng",
]
_PARSER = "def parse(data):\n    raise ValueError\n"

# Objects whose keys are data, such as a size or the name of an operation.
_MAPS = re.compile(
    r".*\.(counters|dscp_priorities|event_counts|meanings|operations|sizes|skipped|values)"
    r"|diff \.fields|fuzz \.(headers|mutators|opcodes)"
)
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


@cache
def printed():
    """Each command, with a value that it printed."""
    values = []
    with TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(PCAPS, "pcaps")
        shutil.copy(HERE / "capture.pcapng", ".")
        Path("parser.py").write_text(_PARSER)
        for run in RUNS:
            line, _, piped = run.partition(" < ")
            words = shlex.split(line)
            # These fork, which is not safe in a process that has threads, as this one does.
            if words[0] in ("fuzz", "watch"):
                with Path(piped or os.devnull).open("rb") as file:
                    done = ibwire_command(*words, stdin=file)
            else:
                done = ibwire_in_process(*words)
            assert done.returncode in (0, 1), f"ibwire {run}: {done.stderr}"
            if "--json" in words:
                command = " ".join(words[: 2 if words[0] == "simulate" else 1]) + " --route" * ("--route" in words)
                values += [(command, value) for value in _documents(done.stdout)]
    return values


def _documents(text):
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def leaves(path, value):
    """Every value inside this one, with its path as jq writes it."""
    if isinstance(value, dict):
        is_map = _MAPS.fullmatch(path)
        inside = [(f"{path}.{'*' if is_map else key}", each) for key, each in value.items()]
    else:
        inside = [(f"{path}[]", each) for each in value] if isinstance(value, list) else []
    for at, each in inside:
        yield at, each
        yield from leaves(at, each)


def json_keys():
    types = defaultdict(set)
    for command, document in printed():
        for path, value in leaves(f"{command} ", document):
            types[path] |= set() if value is None else {_TYPES[type(value)]}
    return {path: "; ".join(sorted(names)) for path, names in types.items()}
