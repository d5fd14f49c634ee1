"""From text to a tree: the limits, the grammar, and the logic that joins tests."""

import re
from collections.abc import Iterable
from functools import cache, reduce
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from ibwire.filters import relations
from ibwire.filters.diagnosis import diagnose
from ibwire.filters.mistakes import MistakeError
from ibwire.filters.nodes import And, Node, Not, Or
from ibwire.filters.relations import Member, Operand

MAX_LENGTH = 64 * 1024
MAX_NESTING = 100
# An xor is written out in And, Or and Not, which doubles the work of both its sides.
MAX_XORS = 8


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise MistakeError(f"the filter has {len(text):,} characters, and the limit is {MAX_LENGTH:,}", MAX_LENGTH)
    parser = _lark().parse_interactive(text)
    read: list[Token] = []
    try:
        for token in _limited(parser.lexer_thread.lex(parser.parser_state)):  # type: ignore[no-untyped-call]
            parser.feed_token(token)
            read.append(token)
        tree: Node = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as error:
        raise diagnose(text, read, Token("STRAY", error.char, error.pos_in_stream)) from None
    except UnexpectedToken as error:
        raise diagnose(text, read, error.token) from None
    return tree


def _limited(tokens: Iterable[Token]) -> Iterable[Token]:
    depth = xors = 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        xors += token.lower() in ("xor", "^^")
        if depth > MAX_NESTING:
            raise MistakeError(f"parentheses nest too deeply: the limit is {MAX_NESTING}", token)
        if xors > MAX_XORS:
            raise MistakeError(f"there are too many xors: the limit is {MAX_XORS}", token)
        yield token


def _negated(term: Node) -> Node:
    # Two cancel, so that only parentheses make a tree deep.
    return term.term if isinstance(term, Not) else Not(term)


def _differ(left: Node, right: Node) -> Node:
    return Or((And((left, _negated(right))), And((_negated(left), right))))


@v_args(inline=True)
class _Builder(Transformer[Token, Node]):
    """A method for each rule of the grammar. The parser calls them as it goes, so nothing recurses."""

    def everything(self) -> Node:
        return And(())

    def disjunction(self, *terms: Node) -> Node:
        return Or(terms)

    def exclusion(self, *terms_and_xors: Any) -> Node:
        terms: tuple[Node, ...] = terms_and_xors[::2]
        return reduce(_differ, terms)

    def conjunction(self, *terms: Node) -> Node:
        return And(terms)

    def negation(self, term: Node) -> Node:
        return _negated(term)

    def presence(self, operand: Operand) -> Node:
        return relations.presence(operand)

    def comparison(self, quantifier: Token | None, left: Operand, relation: Token, right: Operand) -> Node:
        return relations.comparison(left, relation, right, every=_is_all(quantifier))

    def membership(self, quantifier: Token | None, operand: Operand, members: tuple[Member, ...]) -> Node:
        return relations.membership(operand, members, every=bool(_is_all(quantifier)))

    def nonmembership(self, quantifier: Token | None, operand: Operand, members: tuple[Member, ...]) -> Node:
        # Some occurrence is outside the set if not all are inside it.
        return Not(relations.membership(operand, members, every=_is_all(quantifier) is False))

    def set(self, *members: Member) -> tuple[Member, ...]:
        return members

    def member(self, first: Token, last: Token | None = None) -> Member:
        return first, last or first

    def operand(self, value: Token | Operand) -> Operand:
        return value if isinstance(value, Operand) else Operand(value)

    def masked(self, left: Token, right: Token) -> Operand:
        return relations.masked(left, right)


def _is_all(quantifier: Token | None) -> bool | None:
    return None if quantifier is None else quantifier.lower() == "all"


@cache
def _lark() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    # ASCII, or a keyword in any case would also be one with a dotless i.
    return Lark(grammar, parser="lalr", lexer="basic", transformer=_Builder(), g_regex_flags=re.ASCII)
