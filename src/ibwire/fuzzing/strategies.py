"""Strategies for hypothesis. They run the same generators as `ibwire fuzz`, with hypothesis making the choices."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ibwire.codec.packet import Header, Packet
from ibwire.errors import EncodeError, UnknownNameError, missing_extra
from ibwire.fuzzing import generators, plans
from ibwire.fuzzing.cases import Case, Choices
from ibwire.fuzzing.conversation import CONVERSATION_MUTATORS, draw_conversation, mutate_conversation
from ibwire.fuzzing.generators import (
    ENCAPSULATIONS,
    FLOW_CONTROL_KINDS,
    OneOrMore,
    draw_management_packet,
    list_mad_types,
    to_list,
)
from ibwire.fuzzing.mutators import MUTATORS, mutate_packet
from ibwire.headers import BTH
from ibwire.headers.operations import list_extension_headers

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise missing_extra("fuzz", "ibwire.fuzzing") from error

H = TypeVar("H", bound=Header)
T = TypeVar("T")

_MAX_MUTATION_TRIES = 12


class _HypothesisChoices(Choices):
    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__()
        self.draw = draw

    def _choose_number(self, label: str, low: int, high: int, simplest: int) -> int:
        # hypothesis shrinks towards `low`, so swap that value with the simplest.
        number = self.draw(st.integers(low, high))
        return {low: simplest, simplest: low}.get(number, number)

    def _choose_index(self, label: str, count: int) -> int:
        return self.draw(st.sampled_from(range(count)))

    def draw_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.draw(each) if isinstance(each, st.SearchStrategy) else each for name, each in given.items()}


@st.composite
def _make_strategy(draw: st.DrawFn, generate: Callable[[_HypothesisChoices], T | None]) -> T:
    if (result := generate(_HypothesisChoices(draw))) is None:
        reject()
    return result


def any_headers(cls: type[H]) -> st.SearchStrategy[H]:
    """Return a strategy for headers with any value in every field. Only the header's own size is sure to be right."""
    return _make_strategy(lambda choices: generators.draw_any_header(choices, cls))


def valid_headers(cls: type[H], **fields: Any) -> st.SearchStrategy[H]:
    """Return a strategy for legal headers, with computed fields unset. `fields` are fixed values or strategies."""
    return _make_strategy(lambda choices: generators.draw_valid_header(choices, cls, choices.draw_values(fields)))


def rdma_packets(
    link: OneOrMore[str] = None,
    opcode: OneOrMore[str | int] = None,
    *,
    service: OneOrMore[str | int] = None,
    fields: Mapping[str, Any] | None = None,
) -> st.SearchStrategy[Packet]:
    """Return a strategy for well-formed packets with a BTH. `fields` are then set, from values or strategies."""
    needed = generators.find_header_classes(fields or {})
    links, opcodes = generators.parse_links(link), generators.parse_opcodes(opcode, service)
    opcodes_by_link = {
        name: [each for each in opcodes if needed <= {*ENCAPSULATIONS[name], BTH, *list_extension_headers(each)}]
        for name in links
    }
    if not (links := [name for name in links if opcodes_by_link[name]]):
        raise EncodeError(f"no packet of these links and opcodes has {' and '.join(fields or {})}")

    def generate(choices: _HypothesisChoices) -> Packet:
        name = choices.pick("link", links)
        packet = generators.draw_rdma_packet(choices, name, choices.pick("opcode", opcodes_by_link[name]))
        return packet.replace(choices.draw_values(fields)) if fields else packet

    return _make_strategy(generate)


def management_packets(
    link: OneOrMore[str] = None, attribute: type[Header] | Iterable[type[Header]] = ()
) -> st.SearchStrategy[Packet]:
    """Return a strategy for well-formed MAD requests and responses, for the given attributes or for any."""
    attributes = [attribute] if isinstance(attribute, type) else list(attribute)
    mad_types = {name: found for name in generators.parse_links(link) if (found := list_mad_types(name, attributes))}
    if not mad_types:
        raise EncodeError("no MAD on these links has that attribute")

    def generate(choices: _HypothesisChoices) -> Packet:
        name = choices.pick("link", list(mad_types))
        return draw_management_packet(choices, name, mad_types[name])

    return _make_strategy(generate)


def flow_control_packets(kind: OneOrMore[str] = None) -> st.SearchStrategy[Packet]:
    """Return a strategy for flow control packets of the kinds "link" (InfiniBand credits), "pfc" and "pause"."""
    kinds = to_list(kind) or FLOW_CONTROL_KINDS
    if not set(kinds) <= set(FLOW_CONTROL_KINDS):
        raise UnknownNameError(f"the kinds of flow control packet are {', '.join(FLOW_CONTROL_KINDS)}")
    return _make_strategy(lambda choices: generators.draw_flow_control_packet(choices, choices.pick("kind", kinds)))


def conversations(
    link: OneOrMore[str] = None, *, service: OneOrMore[str | int] = None
) -> st.SearchStrategy[list[Packet]]:
    """Return a strategy for loss-free conversations: messages in both directions, each with its response."""
    links, services = generators.parse_links(link), plans.parse_conversation_services(service)
    return _make_strategy(
        lambda choices: draw_conversation(choices, choices.pick("link", links), choices.pick("service", services))
    )


def mutated_packets(
    packets: st.SearchStrategy[Packet] | None = None, mutator: OneOrMore[str] = None
) -> st.SearchStrategy[Case]:
    """Return a strategy for cases in which one mutator has changed a well-formed packet."""
    names, source = plans.parse_mutators(mutator or MUTATORS, MUTATORS), rdma_packets() if packets is None else packets
    return _make_mutating_strategy(source, names, mutate_packet)


def mutated_conversations(
    sequences: st.SearchStrategy[list[Packet]] | None = None, mutator: OneOrMore[str] = None
) -> st.SearchStrategy[Case]:
    """Return a strategy for cases in which one mutator has changed a conversation."""
    names = plans.parse_mutators(mutator or CONVERSATION_MUTATORS, CONVERSATION_MUTATORS)
    source = conversations() if sequences is None else sequences
    return _make_mutating_strategy(source, names, mutate_conversation)


def _make_mutating_strategy(
    source: st.SearchStrategy[T], names: list[str], apply: Callable[[T, list[str], Choices], Case | None]
) -> st.SearchStrategy[Case]:
    def generate(choices: _HypothesisChoices) -> Case | None:
        # Some mutators apply to few packets, and hypothesis objects if most of its examples are rejected.
        tries = (apply(choices.draw(source), names, choices) for _ in range(_MAX_MUTATION_TRIES))
        return next(filter(None, tries), None)

    return _make_strategy(generate)
