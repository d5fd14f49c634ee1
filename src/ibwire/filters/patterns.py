"""The regular expressions of `matches`. RE2 runs them, in a time that is linear in the length of the text."""

import re
from collections.abc import Callable
from typing import Any

from lark import Token

from ibwire.filters.errors import ParseError, quote
from ibwire.filters.literals import unquote

# What PCRE has and RE2 lacks, by the part of the pattern that RE2's error quotes.
_LACKING = {
    r"\\[1-9gk]|\(\?P=": "backreferences",
    r"\(\?<?[=!]": "lookahead or lookbehind",
    r"\(\?>|([*+?]|\{[0-9,]+\})\+$": "atomic groups or possessive quantifiers",
}
_HIGH_BYTE = re.compile(rb"[\x80-\xff]|\\x\{?0*[89a-fA-F][0-9a-fA-F]|\\[23][0-7]{2}")
# Quoted text, a class, an escape, or any other byte.
_ATOM = re.compile(
    rb"\\Q.*?(?:\\E|\Z)|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*+\]?|\\(?:x\{\w+\}|x..|[0-7]{3}|.)|.", re.DOTALL
)


def compile_search(word: Token, *, on_text: bool) -> Callable[[Any], bool]:
    """Return a function that says whether text, or else bytes, has a match for a quoted pattern, ignoring case."""
    import re2  # late, since few filters need it

    if word.type != "STRING":
        raise ParseError('matches needs a regular expression in quotes, as in r"psn=\\d+"', word)
    options, pattern = re2.Options(), unquote(word)
    options.case_sensitive, options.never_capture, options.log_errors = False, True, False
    options.encoding = options.Encoding.UTF8 if on_text else options.Encoding.LATIN1
    try:
        search = re2.compile(pattern if on_text else _ATOM.sub(_keep_case, pattern), options).search
    except re2.error as error:
        raise ParseError(_explain(error.args[0].decode(errors="replace")), word) from None
    if on_text:
        return lambda text: search(text.encode(errors="replace")) is not None
    return lambda data: search(data) is not None


def _keep_case(atom: re.Match[bytes]) -> bytes:
    """Return an atom that matches a byte past ASCII exactly. RE2 would take 0xDE for the capital of 0xFE."""
    return b"(?-i:%b)" % atom[0] if _HIGH_BYTE.search(atom[0]) else atom[0]


def _explain(message: str) -> str:
    cause, _, part = message.partition(": ")
    for pattern, feature in _LACKING.items():
        if re.match(pattern, part):
            return f"ibwire's regular expressions (RE2) have no {feature}, so that none can run for ever"
    return f"this regular expression has an error: {cause}" + (f" in {quote(part)}" if part else "")
