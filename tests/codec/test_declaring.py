"""A wrong declaration cannot load."""

import pytest
from construct import Bit, BitsInteger, Bytes, GreedyBytes, Int8ub, Int16ul, Int24ub, this

from ibwire.declare import Header, Length, bind, field, header
from ibwire.headers import BTH


def declare(size, name="trial", **constructs):
    members = {key: field(con, "", default=0) for key, con in constructs.items()}
    return header(name, "Trial", size=size)(type("Trial", (Header,), members))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: declare(2, a=Int8ub, b=BitsInteger(7)), "take 15 bits, not the 16 declared"),
        (lambda: declare(2, a=Bit, b=Bytes(1), c=BitsInteger(7)), "byte boundary"),
        (lambda: declare(2, a=Int16ul), "cannot be a field"),
        (lambda: declare(0, a=GreedyBytes), "cannot be a field"),
        (lambda: declare(1, a=Int8ub, b=Bytes(this.a * this.a)), "cannot be a field"),
        (lambda: declare(1, a=Int8ub, b=Bytes(this.c)), "sized by an integer before it"),
        (lambda: declare(1, replace=Int8ub), "cannot be the name of a field"),
        (lambda: declare(1, "payload", a=Int8ub), "cannot be the name of a header"),
        (lambda: declare(1, "bth", a=Int8ub), "already a header"),
        (lambda: bind(BTH, BTH, opcod=1), "not an integer"),
    ],
)
def test_refused(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt()


def test_a_length_is_at_most_16_bits():
    members = {"a": field(Int24ub, "", default=None, role=Length(counts_header=True))}
    with pytest.raises(TypeError, match="at most 16 bits"):
        header("trial", "Trial", size=3)(type("Trial", (Header,), members))
