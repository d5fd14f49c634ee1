"""`ibwire topology` on sweeps of fat trees, against tshark's fields: `python benchmarks/topology.py [FOLDER]`."""

import json
from pathlib import Path

from fat_tree import fat_tree, sweep
from processes import IBWIRE, TSHARK, Job, compare, in_folder

import ibwire

# By radix: tshark reads one exchange in this many, since its rate is steady through a sweep.
TREES = {14: 1, 34: 10}
ROUNDS = 3
FIELDS = ["infiniband.nodeinfo.nodeguid", "infiniband.portinfo.lid", "infiniband.smpdirected.initialpath"]


def main() -> None:
    for radix, step in TREES.items():
        nodes, name, sample = fat_tree(radix), f"fat-tree-{radix}.pcap", f"fat-tree-{radix}-sample.pcap"
        if not Path(name).exists():
            ibwire.write(name, sweep(nodes))
        mads = sum(1 for _ in ibwire.read(name))
        sampled = ibwire.write(sample, (frame for frame in ibwire.read(name) if (frame.number - 1) // 2 % step == 0))
        tshark = ["tshark", "-n", "-r", sample, "-T", "fields", *(f"-e{each}" for each in FIELDS)]
        title = f"topology --json, {len(nodes):,} nodes"
        ours = Job(title, mads, [IBWIRE, "topology", name, "--json"])
        compare([Job(TSHARK, sampled, tshark), ours], ROUNDS)
        report = json.loads(Path("out.txt").read_text())
        assert (len(report["vertices"]), len(report["edges"])) == (len(nodes), 3 * radix**3 // 4)
        assert {finding["severity"] for finding in report["findings"]} <= {"info"}


if __name__ == "__main__":
    in_folder(main)
