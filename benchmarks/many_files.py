"""50 million packets in 20 files, against the first 5 million: `python benchmarks/many_files.py [FOLDER]`.

The files take 16 GB and some minutes to make, and are kept in FOLDER if one is given. `--jobs` needs 6 GB in TMPDIR.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import conversations
from large_captures import FIELDS, SMALL
from processes import IBWIRE, Job, compare, in_folder

FILES, EACH = 20, 2_500_000
# All between two hosts, so that the analysis must divide them by connection; and with 1% loss.
TRAFFIC = (64, 1, 0.01)


def make() -> None:
    if not Path("ring").exists():
        print("making the files", file=sys.stderr)
        (part := Path("ring.part")).mkdir(exist_ok=True)
        conversations.write(Path("ring-sample.pcap"), SMALL, *TRAFFIC)
        conversations.rotate([part / f"trace.pcap{number}" for number in range(FILES)], EACH, *TRAFFIC)
        part.rename("ring")


def main() -> None:
    # In another process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(make).result()
    print(f"{sum(path.stat().st_size for path in Path('ring').iterdir()) / 1e9:.1f} GB")
    jobs = [
        Job("tshark -n -T fields", SMALL, ["tshark", "-n", "-r", "ring-sample.pcap", "-T", "fields", *FIELDS]),
        Job("analyze, 2 files", 2 * EACH, [IBWIRE, "analyze", "ring/trace.pcap0", "ring/trace.pcap1"]),
        Job("analyze, 20 files", FILES * EACH, [IBWIRE, "analyze", "ring"]),
        Job("analyze, 20 files, --jobs 2", FILES * EACH, [IBWIRE, "analyze", "ring", "--jobs", "2"]),
        Job("check, 20 files", FILES * EACH, [IBWIRE, "check", "ring"]),
        Job("check, 20 files, --jobs 2", FILES * EACH, [IBWIRE, "check", "ring", "--jobs", "2"]),
    ]
    compare(jobs, "tshark", rounds=1)


if __name__ == "__main__":
    in_folder(main)
