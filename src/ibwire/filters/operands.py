"""The operands of a test as the parser reads them, and their conversion to terms.

The two are apart because a literal has no type of its own: `10` is a number, ten seconds or a byte, and `udp` is a
protocol or a value of `ip.proto`. So a side that has a field is built first, and gives its type to the other.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

from lark import Token

from ibwire.codec import registry
from ibwire.codec.forms import AbsoluteTime, Octets, Seconds
from ibwire.filters import literals
from ibwire.filters.arithmetic import build_arithmetic, choose_literal_type
from ibwire.filters.errors import ParseError
from ibwire.filters.functions import build_call, check_call
from ibwire.filters.slices import build_slice, parse_layers
from ibwire.filters.terms import Integer, Term, is_field_name, resolve_name
from ibwire.filters.tree import Constant

# This bounds the depth of a tree, and the size of a product.
MAX_OPERATIONS = 64


@dataclass
class Operation:
    """An operator, a function's name, a slice or a layer, with what it applies to."""

    token: Token
    operands: tuple["Operand", ...]

    def __post_init__(self) -> None:
        self.size: int = 1 + sum(each.size for each in self.operands if isinstance(each, Operation))
        if self.size > MAX_OPERATIONS:
            cause = f"one side of this test has too many operators, functions and slices: the limit is {MAX_OPERATIONS}"
            raise ParseError(cause, self.token)

    @property
    def is_arithmetic(self) -> bool:
        return self.token.type not in ("WORD", "SLICE", "LAYER")


Operand: TypeAlias = Token | Operation


def has_field(operand: Operand) -> bool:
    """Return whether an operand has a type of its own, as anything that reads a frame has."""
    if isinstance(operand, Token):
        return is_field_name(operand)
    return not operand.is_arithmetic or any(map(has_field, operand.operands))


def get_token(operand: Operand) -> Token:
    """Return the token at which an error in an operand is shown."""
    return operand if isinstance(operand, Token) else operand.token


def is_literal(word: Token, like: Term) -> bool:
    """Return whether a word that meets `like` is a value, and not the name of a field or a protocol."""
    if is_field_name(word):
        # A choice may have a dot, as the code of a finding has.
        return bool(like.choices) and not registry.is_registered(word)
    return like.kind is not Octets or not (word == "frame" or registry.is_registered(word))


def build_term(operand: Operand, like: Term | None = None) -> Term:
    """Return the term for an operand. Its literals take the type of `like`; without that, it must read a frame."""
    if isinstance(operand, Token):
        if not (like and is_literal(operand, like)):
            return resolve_name(operand)
        if like.number:
            return Term.of_number(operand, like.form, Constant(literals.parse_range(like, operand)[0]))
        return Term(operand, like.form, Constant(literals.parse_value(like, operand)))
    token, first = operand.token, operand.operands[0]
    if operand.is_arithmetic:
        return _build_arithmetic(first, token, operand.operands[1], like)
    if token.type == "SLICE":
        return build_slice(build_term(first), token)
    if token.type == "LAYER":
        return resolve_name(get_token(first), parse_layers(token))
    check_call(token, len(operand.operands))
    typed = next(filter(has_field, operand.operands), first)
    term = build_term(typed).by_item()
    like = _widen(term)
    return build_call(token, [term if each is typed else build_term(each, like).by_item() for each in operand.operands])


def _widen(term: Term) -> Term:
    """Return a term like this one whose literals need not fit its field, as in `max(ip.ttl, 300)`."""
    return replace(term, form=Integer()) if term.kind is Integer else term


def _build_arithmetic(left: Operand, symbol: Token, right: Operand, like: Term | None) -> Term:
    def build_beside(operand: Operand, other: Term) -> Term:
        literal_type = choose_literal_type(symbol, other, is_quoted=get_token(operand).type == "STRING")
        return build_term(operand, literal_type).by_item()

    if has_field(right) and not has_field(left):
        second = build_term(right).by_item()
        return build_arithmetic(build_beside(left, second), symbol, second)
    if has_field(left) or like is None:
        if symbol == "&" and all(isinstance(each, Token) and each in registry.SPECS for each in (left, right)):
            raise ParseError("& joins a field and its mask, and && joins tests", symbol)
        first = build_term(left).by_item()
    else:
        # In `frame.time_delta > 1 / 1000`, the 1 is a second.
        first = build_term(left, like) if like.kind in (Seconds, AbsoluteTime) else build_beside(left, like)
    return build_arithmetic(first, symbol, build_beside(right, first))
