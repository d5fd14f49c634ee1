"""Explaining why the parser stopped at a token."""

import re
from collections.abc import Sequence

from lark import Token

from ibwire.filters.errors import ParseError, quote

_VALUE_TOKENS = ("WORD", "STRING")

# The error for each character that starts no token.
_STRAY_CHARACTERS = {
    "$": "ibwire's filters have no macros or field references ($)",
    "@": "ibwire's filters have no raw field operator (@); slice the header, as in bth[9:3]",
    "#": "# is followed by a layer, as in ip.src#2; ibwire's filters have no comments",
    "[": "this '[' is never closed",
    **dict.fromkeys("\"'\u2018\u2019\u201c\u201d\u201e", "this quote is never closed"),
}
_TYPOS = {"=": "==", "=>": ">=", "=<": "<=", "<>": "!=", "|": "||", "^": "^^", "≠": "!=", "≤": "<=", "≥": ">="}
_BPF_KEYWORD = re.compile(r"host|net|port|portrange|src|dst|proto|ether|ip6|vlan|less|greater|broadcast|multicast")


def explain_syntax_error(text: str, read: Sequence[Token], found: Token) -> ParseError:
    """Explain a syntax error, given the tokens `read` and the token `found` after them, which is empty at the end."""
    if not found:
        return _explain_early_end(read, len(text.rstrip()))
    previous = read[-1] if read else Token("START", "")
    if found in _STRAY_CHARACTERS:
        return ParseError(_STRAY_CHARACTERS[found], found)
    for start, typed in _list_operator_candidates(text, previous, found):
        if typed in _TYPOS:
            cause = f"{typed!r} is not an operator; did you mean {_TYPOS[typed]}?"
            return ParseError(cause, Token("OPERATOR", typed, start))
    if previous.type in _VALUE_TOKENS and found.type in _VALUE_TOKENS:
        return _explain_adjacent_values(read, found)
    if found == "{" or (found == "," and "{" in read[-2:]):
        return ParseError("a set follows 'in', as in bth.psn in {1, 5..9}", found)
    if found.type == "LAYER":
        return ParseError("a layer follows the name of a field or a header, as in ip.src#2", found)
    if re.fullmatch("[=!<>]=*", found) and "&" in read[-3:]:
        return ParseError("& joins a field and its mask, and && joins tests", found)
    if previous.lower() == "in":
        return ParseError("a set goes in braces, as in bth.psn in {1, 5..9}", found)
    return ParseError(f"{quote(found)} was not expected here", found)


def _list_operator_candidates(text: str, previous: Token, found: Token) -> list[tuple[int, str]]:
    """Return the offset and text of each possible mistyped operator. Its first half may be the previous token."""
    start = found.start_pos or 0
    joined = [(previous.start_pos or 0, previous + found)] if previous.end_pos == start else []
    return [*joined, (start, text[start : start + 2]), (start, str(found))]


def _explain_early_end(read: Sequence[Token], end: int) -> ParseError:
    unclosed: list[Token] = []
    for token in read:
        if token in ("(", "{"):
            unclosed.append(token)
        elif token in (")", "}"):
            unclosed.pop()
    if unclosed and (read[-1].type in (*_VALUE_TOKENS, "SLICE", "LAYER") or read[-1] in (")", "}")):
        return ParseError(f"this {quote(unclosed[-1])} is never closed", unclosed[-1])
    return ParseError(f"the filter ends too soon, after {quote(read[-1])}", end)


def _explain_adjacent_values(read: Sequence[Token], found: Token) -> ParseError:
    if read.count("{") > read.count("}"):
        return ParseError("the members of a set are separated by commas", found)
    if _BPF_KEYWORD.fullmatch(read[-1]) or _BPF_KEYWORD.fullmatch(found):
        cause = "this looks like a BPF capture filter; a display filter reads udp.port == 4791 and ip.addr == 192.0.2.1"
        return ParseError(cause, found)
    return ParseError(f"an operator is missing before {quote(found)}", found)
