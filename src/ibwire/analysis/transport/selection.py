"""Choosing connections by what a user knows of them: a QP number, an IP address, a GID or a LID."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport.addresses import Addresses
from ibwire.errors import UnknownNameError
from ibwire.table.columns import Array, Bools
from ibwire.values import GID

_NUMBER = re.compile(r"(?:(?P<kind>qpn?|lid)\s*[=: ]?\s*)?(?P<number>0x[0-9a-f]{1,8}|[0-9]{1,9})", re.IGNORECASE)


class Term(NamedTuple):
    """Either end has one of these."""

    qpn: int | None = None
    lid: int | None = None
    gid: GID | None = None


def terms_of(wanted: str | int | Iterable[str | int]) -> tuple[Term, ...]:
    return tuple(_term(str(each).strip()) for each in ([wanted] if isinstance(wanted, str | int) else wanted))


def _term(text: str) -> Term:
    """A bare number is a QP or a LID, whichever there is."""
    if match := _NUMBER.fullmatch(text):
        digits, kind = match["number"].lower(), (match["kind"] or "").lower()
        number = int(digits, 16 if digits.startswith("0x") else 10)
        return Term(qpn=None if kind == "lid" else number, lid=None if kind.startswith("qp") else number)
    try:
        return Term(gid=GID(text) if ":" in text else GID.from_ip(text))
    except ValueError:
        raise UnknownNameError(
            f"{text!r} names no connection: give a QP number (40, 0x28 or qp=0x28), an IP address, a GID or lid=7"
        ) from None


def matching(connections: Array, terms: Iterable[Term], addresses: Addresses) -> Bools:
    """Those that every term names."""
    matches = np.ones(len(connections), bool)
    for qpn, lid, gid in terms:
        keys = addresses.keys_of_gid(gid) if gid else [] if lid is None else addresses.keys_of_lid(lid)
        matches &= (
            np.isin(connections["address"], keys) | np.isin(connections["qpn"], [] if qpn is None else [qpn])
        ).any(axis=1)
    return matches
