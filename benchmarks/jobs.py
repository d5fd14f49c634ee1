"""How often `analyze` names the host that slows or hangs a generated job.

Tune on seeds under 10,000, and keep the default seeds for reporting.
"""

import argparse
import io
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from job_model import FAULTS, HANGS, PATTERNS, Job, Truth, draw, play

import ibwire

RIGHT, WRONG, MISSED, QUIET, ALARM = "Right culprit alone", "Wrong host", "Missed", "Quiet", "False alarm"


class Score(NamedTuple):
    job: Job
    truth: Truth
    verdict: str
    pattern: str | None
    # The code and the hosts of each finding above info.
    alarms: list[tuple[str, tuple[str | int, ...]]]


def score(seed: int) -> Score:
    """The right host under the wrong code counts as missed."""
    job = draw(seed)
    capture, truth = play(job)
    report = ibwire.analyze(io.BytesIO(capture), jobs=1)
    alarms = [(finding.code, finding.hosts) for finding in report.findings if finding.severity != "info"]
    blames = {(code, host) for code, hosts in alarms if code in ("job.straggler", "job.hang") for host in hosts}
    if truth.culprit is None:
        verdict = ALARM if alarms else QUIET
    elif any(host != truth.culprit for _, host in blames):
        verdict = WRONG
    else:
        code = "job.hang" if truth.fault in HANGS else "job.straggler"
        verdict = RIGHT if blames == {(code, truth.culprit)} else MISSED
    return Score(job, truth, verdict, report.jobs[0].pattern if report.jobs else None, alarms)


def print_row(fault: str, pattern: str, scores: list[Score]) -> None:
    counts = Counter(each.verdict for each in scores)
    faulty, healthy = counts[RIGHT] + counts[WRONG] + counts[MISSED], counts[QUIET] + counts[ALARM]

    def share(part: int, whole: int) -> str:
        return f"{part} ({part / whole:.1%})" if whole else ""

    cells = [share(counts[verdict], faulty) for verdict in (RIGHT, WRONG, MISSED)] + [share(counts[ALARM], healthy)]
    patterns = share(sum(each.pattern == each.truth.pattern for each in scores), len(scores))
    print("|", " | ".join([fault, pattern, str(len(scores)), *cells, patterns]), "|")


def print_scores(scores: list[Score]) -> None:
    print(f"| Fault | Pattern | Jobs | {RIGHT} | {WRONG} | {MISSED} | {ALARM} | Right pattern |")
    print("|---|---|" + "--:|" * 6)
    for fault in FAULTS:
        for pattern in PATTERNS:
            if chosen := [each for each in scores if (each.truth.fault, each.truth.pattern) == (fault, pattern)]:
                print_row(fault, pattern, chosen)
    print_row("**any fault**", "all", [each for each in scores if each.truth.culprit])
    print_row("**none**", "all", [each for each in scores if not each.truth.culprit])
    print()
    for job, truth, verdict, pattern, alarms in scores:
        if verdict not in (RIGHT, QUIET) or pattern != truth.pattern:
            print(f"- {job.seed}: {verdict}. Culprit {truth.culprit}; found {pattern}, {alarms}. `{job}`")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=10_000)
    parser.add_argument("count", type=int, nargs="?", default=500)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the first seed's capture, and score nothing")
    options = parser.parse_args()
    if options.save:
        job = draw(options.first_seed)
        capture, truth = play(job)
        options.save.write_bytes(capture)
        print(job, truth, sep="\n")
    else:
        with ProcessPoolExecutor(2) as pool:
            print_scores(list(pool.map(score, range(options.first_seed, options.first_seed + options.count))))


if __name__ == "__main__":
    main()
