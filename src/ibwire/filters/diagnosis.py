"""Why text does not parse, in terms of what its author probably meant."""

import re
from collections.abc import Sequence

from lark import Token

from ibwire.filters.mistakes import MistakeError, lacking, quoted

_VALUES = ("WORD", "STRING")

# What is found where parsing stops; the syntax that it begins; what to do instead.
_LACKING = [
    (r"\[", "slices", "name a field, or test its bits with &"),
    (r"(?i)matches\b|~", "regular expressions (matches, ~)", "contains finds fixed text"),
    (r"#", "layer operator (#) or comments", "a test sees every occurrence of a field"),
    (r"\$", "macros or field references ($)", ""),
    (r"@", "raw field operator (@)", ""),
    (r"[-+*/%]", "arithmetic", ""),
]
_MISTYPED = {"=": "==", "=>": ">=", "=<": "<=", "<>": "!=", "|": "||", "^": "^^", "≠": "!=", "≤": "<=", "≥": ">="}
_BPF = re.compile(r"host|net|port|portrange|src|dst|proto|ether|ip6|vlan|less|greater|broadcast|multicast")


def diagnose(text: str, read: Sequence[Token], found: Token) -> MistakeError:
    """The parser took the tokens `read`, and then could not take `found`, which is empty at the end."""
    if not found:
        return _unfinished(read, len(text.rstrip()))
    previous = read[-1] if read else Token("START", "")
    for pattern, syntax, advice in _LACKING:
        if re.match(pattern, found):
            return lacking(syntax, found, advice)
    if found == "(" and previous.type == "WORD":
        return lacking(f"functions, such as {quoted(previous)}", previous)
    for start, typed in _operators(text, previous, found):
        if typed in _MISTYPED:
            cause = f"{typed!r} is not an operator; did you mean {_MISTYPED[typed]}?"
            return MistakeError(cause, Token("OPERATOR", typed, start))
    if re.fullmatch("[\"'\u2018\u2019\u201c-\u201e]", found):
        return MistakeError("this quote is never closed", found)
    if previous.type in _VALUES and found.type in _VALUES:
        return _two_values(read, found)
    if found == "{":
        return lacking("arithmetic in braces", found, "a set follows 'in', as in bth.psn in {1, 5..9}")
    if previous.lower() == "in":
        return MistakeError("a set goes in braces, as in bth.psn in {1, 5..9}", found)
    return MistakeError(f"{quoted(found)} was not expected here", found)


def _operators(text: str, previous: Token, found: Token) -> list[tuple[int, str]]:
    """Where a mistyped operator may start, and its text. Its first half may have been read as a token."""
    start = found.start_pos or 0
    joined = [(previous.start_pos or 0, previous + found)] if previous.end_pos == start else []
    return [*joined, (start, text[start : start + 2]), (start, str(found))]


def _unfinished(read: Sequence[Token], end: int) -> MistakeError:
    unclosed: list[Token] = []
    for token in read:
        if token in ("(", "{"):
            unclosed.append(token)
        elif token in (")", "}"):
            unclosed.pop()
    if unclosed and (read[-1].type in _VALUES or read[-1] in (")", "}")):
        return MistakeError(f"this {quoted(unclosed[-1])} is never closed", unclosed[-1])
    return MistakeError(f"the filter ends too soon, after {quoted(read[-1])}", end)


def _two_values(read: Sequence[Token], found: Token) -> MistakeError:
    if read.count("{") > read.count("}"):
        return MistakeError("the members of a set are separated by commas", found)
    if _BPF.fullmatch(read[-1]) or _BPF.fullmatch(found):
        cause = "this looks like a BPF capture filter; a display filter reads udp.port == 4791 and ip.addr == 192.0.2.1"
        return MistakeError(cause, found)
    return MistakeError(f"an operator is missing before {quoted(found)}", found)
