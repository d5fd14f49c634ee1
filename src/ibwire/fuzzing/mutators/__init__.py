"""Each mutator makes a well-formed packet wrong, or unusual, in one way. CRCs stay good unless they are the point."""

from ibwire.fuzzing.mutators import sizes, values  # noqa: F401  # they enter themselves
from ibwire.fuzzing.mutators.tools import MUTATORS, mutated

__all__ = ["MUTATORS", "mutated"]
