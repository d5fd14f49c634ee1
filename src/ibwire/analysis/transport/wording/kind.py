"""A kind of finding: how grave it is, what happened, and what to check next."""

from collections.abc import Callable
from typing import NamedTuple

from ibwire.analysis.transport.cases import Case
from ibwire.findings import Severity

# From a case, the end that made the requests and the end that was to answer them.
Words = Callable[[Case, str, str], str]


class Kind(NamedTuple):
    severity: Severity
    words: Words
    advice: str
    # The total by which the worst connection is chosen; else the number of occurrences.
    weight: str = ""


def kind(severity: Severity, advice: str, weight: str = "") -> Callable[[Words], Kind]:
    return lambda words: Kind(severity, words, advice, weight)
