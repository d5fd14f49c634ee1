"""The jobs of an `analyze` report, as text and as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high, median_low
from typing import Any

from ibwire.analysis.jobs.report import Job, JobStep
from ibwire.analysis.report import format_address
from ibwire.cli.render.columns import align_columns
from ibwire.cli.render.findings import wrap_text
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted, format_bytes, format_duration

# -V lifts these limits.
_MAX_JOBS, _MAX_STEPS = 2, 3
_BARRIER_SHARE = 0.001
STEP_HEADINGS = ["Step", "Starts", "Takes", "Bus bandwidth", "Late", "By"]
_JSON_NAMES = {"from_rank": "from", "to_rank": "to"}


def describe_job(job: Job) -> str:
    """Return what a job is and how fast it runs, in one line."""
    library = f"NCCL {job.version}{' ' if job.pattern else ', '}" if job.library else ""
    kind = library + (job.pattern or "no known pattern")
    is_partial = not all(each.is_observed for each in job.ranks)
    facts = [kind, counted(len(job.ranks), "rank") + " in sight" * is_partial]
    facts += [counted(job.channels, "channel")] if job.channels else []
    # Steps that move next to nothing, such as barriers, say nothing of its speed.
    most = max(_count_bytes(each) for each in job.steps)
    steps = [each for each in job.steps if _count_bytes(each) >= _BARRIER_SHARE * most]
    time = format_duration(median_high(each.duration_ns for each in steps))
    facts.append(f"{counted(len(job.steps), 'step')} of {'typically ' * bool(job.steps[1:])}{time}")
    if rates := [each.bus_bandwidth for each in steps if each.bus_bandwidth]:
        facts.append(f"bus bandwidth {format_bytes(median_low(rates))}/s")
    return ", ".join(facts)


def list_limits(job: Job) -> Iterator[str]:
    """Yield a sentence for each thing that the capture was too large for."""
    if job.resolution_ns > 1000:
        yield f"Waits under {format_duration(job.resolution_ns)} were not looked at."
    if job.since_ns:
        yield f"Nor were the steps in the first {format_duration(job.since_ns)}: choose those with --end."


def _count_bytes(step: JobStep) -> int:
    return (step.bus_bandwidth or 0) * step.duration_ns


def format_jobs(jobs: Sequence[Job], style: Style, *, everything: bool) -> Iterator[str]:
    """Yield a line for each job, and a table of the steps in which a rank was latest."""
    for number, job in enumerate(jobs if everything else jobs[:_MAX_JOBS], 1):
        yield ""
        yield from wrap_text(describe_job(job), f"Job {number}: ", style.width)
        yield from (style.paint("dim", each) for each in list_limits(job))
        steps = list(enumerate(job.steps, 1))
        if not everything:
            steps = sorted(
                sorted((each for each in steps if each[1].late_ns), key=lambda each: -each[1].late_ns)[:_MAX_STEPS]
            )
        if steps:
            yield from align_columns([STEP_HEADINGS, *format_step_rows(job, steps)], style, left=(4,))
    if not everything and jobs[_MAX_JOBS:]:
        yield style.paint("dim", f"and {counted(len(jobs) - _MAX_JOBS, 'more job')}: -V lists them")


def format_step_rows(job: Job, steps: Iterable[tuple[int, JobStep]]) -> list[list[str]]:
    """Return the cells of some steps, given with their numbers."""
    names = {each.address: each.name for each in job.ranks}
    return [_format_step(job, number, step, names.get(step.late_address or "")) for number, step in steps]


def _format_step(job: Job, number: int, step: JobStep, name: str | None) -> list[str]:
    late = "" if step.late_address is None else escape_unprintable(name or format_address(step.late_address))
    return [
        str(number),
        f"{step.start_ns / 1e9:.6f}",
        format_duration(step.duration_ns),
        "-" if step.bus_bandwidth is None else f"{format_bytes(step.bus_bandwidth)}/s",
        f"rank {step.late_rank} at " * (job.has_own_ranks and step.late_rank is not None) + late,
        format_duration(step.late_ns) if step.late_ns else "",
    ]


def job_to_json(job: Job) -> dict[str, Any]:
    return {name: value for name, value in vars(job).items() if name != "timeline"} | {
        "ranks": list(map(vars, job.ranks)),
        "edges": [{_JSON_NAMES.get(name, name): value for name, value in vars(each).items()} for each in job.edges],
        "steps": list(map(vars, job.steps)),
    }
