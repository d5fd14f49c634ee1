"""Parsing a display filter into a tree, and explaining syntax errors."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from ibwire.filters import comparisons
from ibwire.filters.comparisons import Member, Operand
from ibwire.filters.errors import ParseError, make_unsupported_error, quote
from ibwire.filters.tree import And, Node, Not, Or

MAX_LENGTH = 64 * 1024
MAX_NESTING = 100
# An xor is written out in And, Or and Not, which doubles the work of both its sides.
MAX_XORS = 8


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise ParseError(f"the filter has {len(text):,} characters, and the limit is {MAX_LENGTH:,}", MAX_LENGTH)
    parser = _load_parser().parse_interactive(text)
    read: list[Token] = []
    try:
        for token in _enforce_limits(parser.lexer_thread.lex(parser.parser_state)):  # type: ignore[no-untyped-call]
            parser.feed_token(token)
            read.append(token)
        tree: Node = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as error:
        raise _explain_syntax_error(text, read, Token("STRAY", error.char, error.pos_in_stream)) from None
    except UnexpectedToken as error:
        raise _explain_syntax_error(text, read, error.token) from None
    return tree


def _enforce_limits(tokens: Iterable[Token]) -> Iterable[Token]:
    depth = xors = 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        xors += token.lower() in ("xor", "^^")
        if depth > MAX_NESTING:
            raise ParseError(f"parentheses nest too deeply: the limit is {MAX_NESTING}", token)
        if xors > MAX_XORS:
            raise ParseError(f"there are too many xors: the limit is {MAX_XORS}", token)
        yield token


def _negate(term: Node) -> Node:
    # Double negation cancels, so that only parentheses make a tree deep.
    return term.term if isinstance(term, Not) else Not(term)


def _build_xor(left: Node, right: Node) -> Node:
    return Or((And((left, _negate(right))), And((_negate(left), right))))


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, Node]):
    """Builds the tree, with a method for each grammar rule. The parser calls them as it goes, so nothing recurses."""

    def everything(self) -> Node:
        return And(())

    def disjunction(self, *terms: Node) -> Node:
        return Or(terms)

    def exclusion(self, *terms_and_xors: Any) -> Node:
        terms: tuple[Node, ...] = terms_and_xors[::2]
        return reduce(_build_xor, terms)

    def conjunction(self, *terms: Node) -> Node:
        return And(terms)

    def negation(self, term: Node) -> Node:
        return _negate(term)

    def presence(self, operand: Operand) -> Node:
        return comparisons.build_presence_test(operand)

    def comparison(self, quantifier: Token | None, left: Operand, relation: Token, right: Operand) -> Node:
        return comparisons.build_comparison(left, relation, right, every=_is_all(quantifier))

    def membership(self, quantifier: Token | None, operand: Operand, members: tuple[Member, ...]) -> Node:
        return comparisons.build_membership_test(operand, members, every=bool(_is_all(quantifier)))

    def nonmembership(self, quantifier: Token | None, operand: Operand, members: tuple[Member, ...]) -> Node:
        # Some occurrence is outside the set if not all are inside it.
        return Not(comparisons.build_membership_test(operand, members, every=_is_all(quantifier) is False))

    def set(self, *members: Member) -> tuple[Member, ...]:
        return members

    def member(self, first: Token, last: Token | None = None) -> Member:
        return first, last or first

    def operand(self, value: Token | Operand) -> Operand:
        return value if isinstance(value, Operand) else Operand(value)

    def masked(self, left: Token, right: Token) -> Operand:
        return comparisons.build_masked_operand(left, right)


def _is_all(quantifier: Token | None) -> bool | None:
    return None if quantifier is None else quantifier.lower() == "all"


@cache
def _load_parser() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    # Without re.ASCII, a case-insensitive keyword would also match with a Turkish dotless i.
    return Lark(grammar, parser="lalr", lexer="basic", transformer=_TreeBuilder(), g_regex_flags=re.ASCII)


_VALUE_TOKENS = ("WORD", "STRING")

# Wireshark syntax that ibwire lacks: a pattern for its first token, its name, and what to do instead.
_UNSUPPORTED_SYNTAX = [
    (r"\[", "slices", "name a field, or test its bits with &"),
    (r"(?i)matches\b|~", "regular expressions (matches, ~)", "contains finds fixed text"),
    (r"#", "layer operator (#) or comments", "a test sees every occurrence of a field"),
    (r"\$", "macros or field references ($)", ""),
    (r"@", "raw field operator (@)", ""),
    (r"[-+*/%]", "arithmetic", ""),
]
_TYPOS = {"=": "==", "=>": ">=", "=<": "<=", "<>": "!=", "|": "||", "^": "^^", "≠": "!=", "≤": "<=", "≥": ">="}
_BPF_KEYWORD = re.compile(r"host|net|port|portrange|src|dst|proto|ether|ip6|vlan|less|greater|broadcast|multicast")


def _explain_syntax_error(text: str, read: Sequence[Token], found: Token) -> ParseError:
    """Explain a syntax error, given the tokens `read` and the token `found` after them, which is empty at the end."""
    if not found:
        return _explain_early_end(read, len(text.rstrip()))
    previous = read[-1] if read else Token("START", "")
    for pattern, syntax, advice in _UNSUPPORTED_SYNTAX:
        if re.match(pattern, found):
            return make_unsupported_error(syntax, found, advice)
    if found == "(" and previous.type == "WORD":
        return make_unsupported_error(f"functions, such as {quote(previous)}", previous)
    for start, typed in _list_operator_candidates(text, previous, found):
        if typed in _TYPOS:
            cause = f"{typed!r} is not an operator; did you mean {_TYPOS[typed]}?"
            return ParseError(cause, Token("OPERATOR", typed, start))
    if re.fullmatch("[\"'\u2018\u2019\u201c-\u201e]", found):
        return ParseError("this quote is never closed", found)
    if previous.type in _VALUE_TOKENS and found.type in _VALUE_TOKENS:
        return _explain_adjacent_values(read, found)
    if found == "{":
        return make_unsupported_error("arithmetic in braces", found, "a set follows 'in', as in bth.psn in {1, 5..9}")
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
    if unclosed and (read[-1].type in _VALUE_TOKENS or read[-1] in (")", "}")):
        return ParseError(f"this {quote(unclosed[-1])} is never closed", unclosed[-1])
    return ParseError(f"the filter ends too soon, after {quote(read[-1])}", end)


def _explain_adjacent_values(read: Sequence[Token], found: Token) -> ParseError:
    if read.count("{") > read.count("}"):
        return ParseError("the members of a set are separated by commas", found)
    if _BPF_KEYWORD.fullmatch(read[-1]) or _BPF_KEYWORD.fullmatch(found):
        cause = "this looks like a BPF capture filter; a display filter reads udp.port == 4791 and ip.addr == 192.0.2.1"
        return ParseError(cause, found)
    return ParseError(f"an operator is missing before {quote(found)}", found)
