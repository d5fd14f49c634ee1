"""Parsing a display filter into a tree."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from importlib.resources import files
from typing import TypeAlias

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from ibwire.codec import registry
from ibwire.filters import comparisons
from ibwire.filters.errors import ParseError, quote
from ibwire.filters.operands import Operand, Operation
from ibwire.filters.syntax_errors import explain_syntax_error
from ibwire.filters.tree import And, Node, Not, Or

MAX_LENGTH = 64 * 1024
MAX_NESTING = 100
# An xor is written out in And, Or and Not, which doubles the work of both its sides.
MAX_XORS = 8

_Members: TypeAlias = tuple[tuple[Node | Operand, ...], ...]
_QUOTIENT = re.compile(r"[0-9]\w*(/[0-9]\w*)+")


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise ParseError(f"the filter has {len(text):,} characters, and the limit is {MAX_LENGTH:,}", MAX_LENGTH)
    parser = _load_parser().parse_interactive(text)
    read: list[Token] = []
    try:
        tokens = parser.lexer_thread.lex(parser.parser_state)  # type: ignore[no-untyped-call]
        for token in _enforce_limits(part for each in tokens for part in _split_arithmetic(each)):
            parser.feed_token(token)
            read.append(token)
        tree = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as error:
        raise explain_syntax_error(text, read, Token("STRAY", error.char, error.pos_in_stream)) from None
    except UnexpectedToken as error:
        raise explain_syntax_error(text, read, error.token) from None
    return _to_test(tree)


def _split_arithmetic(token: Token) -> Iterator[Token]:
    """Yield the tokens of `frame.len-14` or `1024/8`. A word such as 192.0.2.0/24 or 02-00-00-00-0a-01 stays whole."""
    pieces, start = re.split("([-/])", token), token.start_pos or 0
    has_field = any("." in piece and registry.is_registered(piece) for piece in pieces)
    if token.type != "WORD" or not (has_field or _QUOTIENT.fullmatch(token)):
        yield token
        return
    for piece in pieces:
        yield Token({"-": "MINUS", "/": "SLASH"}.get(piece, "WORD"), piece, start, end_pos=start + len(piece))
        start += len(piece)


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


def _to_test(item: Node | Operand) -> Node:
    return comparisons.build_presence_test(item) if isinstance(item, Token | Operation) else item


def _to_operand(item: Node | Operand, user: Token) -> Operand:
    if not isinstance(item, Token | Operation):
        advice = "; && joins tests" if user == "&" else ""
        raise ParseError(f"{quote(user)} takes a field or a value, and not a test{advice}", user)
    return item


def _build_operation(token: Token, *items: Node | Operand) -> Operation:
    return Operation(token, tuple(_to_operand(item, token) for item in items))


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

    def disjunction(self, *terms: Node | Operand) -> Node:
        return Or(tuple(map(_to_test, terms)))

    def exclusion(self, *terms_and_xors: Node | Operand) -> Node:
        return reduce(_build_xor, map(_to_test, terms_and_xors[::2]))

    def conjunction(self, *terms: Node | Operand) -> Node:
        return And(tuple(map(_to_test, terms)))

    def negation(self, term: Node | Operand) -> Node:
        return _negate(_to_test(term))

    def comparison(
        self, quantifier: Token | None, left: Node | Operand, relation: Token, right: Node | Operand
    ) -> Node:
        left, right = _to_operand(left, relation), _to_operand(right, relation)
        return comparisons.build_comparison(left, relation, right, every=_is_all(quantifier))

    def membership(self, quantifier: Token | None, item: Node | Operand, word: Token, members: _Members) -> Node:
        return _build_membership_test(item, word, members, every=bool(_is_all(quantifier)))

    def nonmembership(self, quantifier: Token | None, item: Node | Operand, word: Token, members: _Members) -> Node:
        # Some occurrence is outside the set if not all are inside it.
        return Not(_build_membership_test(item, word, members, every=_is_all(quantifier) is False))

    def set(self, *members: tuple[Node | Operand, ...]) -> _Members:
        return members

    def member(self, *ends: Node | Operand) -> tuple[Node | Operand, ...]:
        return ends

    def arithmetic(self, left: Node | Operand, symbol: Token, right: Node | Operand) -> Operation:
        return _build_operation(symbol, left, right)

    def signed(self, sign: Token, item: Node | Operand) -> Operand:
        if isinstance(item, Token) and item.type == "WORD" and re.match("[0-9.]", item):
            return sign.update("WORD", sign + item)
        return _build_operation(sign, sign.update("WORD", "0"), item)

    def function(self, name: Token, *arguments: Node | Operand) -> Operation:
        return _build_operation(name, *arguments)

    def suffixed(self, item: Node | Operand, suffix: Token) -> Operation:
        return _build_operation(suffix, item)


def _build_membership_test(item: Node | Operand, word: Token, members: _Members, *, every: bool) -> Node:
    ranges = [(_to_operand(ends[0], word), _to_operand(ends[-1], word)) for ends in members]
    return comparisons.build_membership_test(_to_operand(item, word), ranges, every=every)


def _is_all(quantifier: Token | None) -> bool | None:
    return None if quantifier is None else quantifier.lower() == "all"


@cache
def _load_parser() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    # Without re.ASCII, a case-insensitive keyword would also match with a Turkish dotless i.
    return Lark(grammar, parser="lalr", lexer="basic", transformer=_TreeBuilder(), g_regex_flags=re.ASCII)
