"""hypothesis strategies. They run the same generators as `ibwire fuzz`, with hypothesis making the choices."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ibwire.codec.packet import Header, Packet
from ibwire.errors import EncodeError, UnknownNameError, missing_extra
from ibwire.fuzzing import generators, plans
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.choices import Choices
from ibwire.fuzzing.generators import CARRIERS, FLOW_CONTROL_KINDS, OneOrMore, several
from ibwire.fuzzing.management import management_packet, topics_of
from ibwire.fuzzing.mutators import MUTATORS
from ibwire.fuzzing.sequences import SEQUENCE_MUTATORS, conversation
from ibwire.headers import BTH
from ibwire.headers.operations import chain

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise missing_extra("fuzz", "ibwire.fuzzing") from error

H = TypeVar("H", bound=Header)
T = TypeVar("T")

_TRIES = 12


class _Drawn(Choices):
    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__()
        self.draw = draw

    def _number(self, label: str, low: int, high: int, simplest: int) -> int:
        # hypothesis shrinks towards `low`, so let that stand for the simplest, and the simplest for it.
        number = self.draw(st.integers(low, high))
        return {low: simplest, simplest: low}.get(number, number)

    def _index(self, label: str, count: int) -> int:
        return self.draw(st.sampled_from(range(count)))

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.draw(each) if isinstance(each, st.SearchStrategy) else each for name, each in given.items()}


@st.composite
def _strategy(draw: st.DrawFn, generate: Callable[[_Drawn], T | None]) -> T:
    if (result := generate(_Drawn(draw))) is None:
        reject()
    return result


def any_headers(cls: type[H]) -> st.SearchStrategy[H]:
    """Every field given, with any value that fits. Only the header's own size is sure to be right."""
    return _strategy(lambda choices: generators.any_header(choices, cls))


def valid_headers(cls: type[H], **fields: Any) -> st.SearchStrategy[H]:
    """With right versions, nothing reserved, and computed fields left out. `fields` are values or strategies."""
    return _strategy(lambda choices: generators.valid_header(choices, cls, choices.values(fields)))


def rdma_packets(
    link: OneOrMore[str] = None,
    opcode: OneOrMore[str | int] = None,
    *,
    service: OneOrMore[str | int] = None,
    fields: Mapping[str, Any] | None = None,
) -> st.SearchStrategy[Packet]:
    """Well-formed packets with a BTH, in which `fields` are then set to the values or strategies given."""
    needed = generators.headers_named(fields or {})
    links, opcodes = generators.links_of(link), generators.opcodes_of(opcode, service)
    fitting = {name: [each for each in opcodes if needed <= {*CARRIERS[name], BTH, *chain(each)}] for name in links}
    if not (links := [name for name in links if fitting[name]]):
        raise EncodeError(f"no packet of these links and opcodes has {' and '.join(fields or {})}")

    def generate(choices: _Drawn) -> Packet:
        name = choices.pick("link", links)
        packet = generators.rdma_packet(choices, name, choices.pick("opcode", fitting[name]))
        return packet.replace(choices.values(fields)) if fields else packet

    return _strategy(generate)


def management_packets(
    link: OneOrMore[str] = None, attribute: type[Header] | Iterable[type[Header]] = ()
) -> st.SearchStrategy[Packet]:
    """Well-formed MADs, requests and answers, about any attribute or about these."""
    attributes = [attribute] if isinstance(attribute, type) else list(attribute)
    topics = {name: found for name in generators.links_of(link) if (found := topics_of(name, attributes))}
    if not topics:
        raise EncodeError("no MAD of these links is about that")

    def generate(choices: _Drawn) -> Packet:
        name = choices.pick("link", list(topics))
        return management_packet(choices, name, topics[name])

    return _strategy(generate)


def flow_control_packets(kind: OneOrMore[str] = None) -> st.SearchStrategy[Packet]:
    """Of the kinds "link", "pfc" and "pause"."""
    kinds = several(kind) or FLOW_CONTROL_KINDS
    if not set(kinds) <= set(FLOW_CONTROL_KINDS):
        raise UnknownNameError(f"the kinds of flow control packet are {', '.join(FLOW_CONTROL_KINDS)}")
    return _strategy(lambda choices: generators.flow_control_packet(choices, choices.pick("kind", kinds)))


def conversations(
    link: OneOrMore[str] = None, *, service: OneOrMore[str | int] = None
) -> st.SearchStrategy[list[Packet]]:
    """Loss-free messages in both directions of one connection, each with its answer."""
    links, services = generators.links_of(link), plans.conversation_services(service)
    return _strategy(
        lambda choices: conversation(choices, choices.pick("link", links), choices.pick("service", services))
    )


def mutated_packets(
    packets: st.SearchStrategy[Packet] | None = None, mutator: OneOrMore[str] = None
) -> st.SearchStrategy[Case]:
    """Well-formed packets, each changed by one mutator."""
    names, source = plans.mutators_of(mutator or MUTATORS, MUTATORS), rdma_packets() if packets is None else packets
    return _mutated(source, names, plans.mutate)


def mutated_conversations(
    sequences: st.SearchStrategy[list[Packet]] | None = None, mutator: OneOrMore[str] = None
) -> st.SearchStrategy[Case]:
    """Conversations, each changed by one mutator."""
    names = plans.mutators_of(mutator or SEQUENCE_MUTATORS, SEQUENCE_MUTATORS)
    source = conversations() if sequences is None else sequences
    return _mutated(source, names, plans.mutate_sequence)


def _mutated(
    source: st.SearchStrategy[T], names: list[str], mutate: Callable[[T, list[str], Choices], Case | None]
) -> st.SearchStrategy[Case]:
    def generate(choices: _Drawn) -> Case | None:
        # Some mutators apply to few packets, and hypothesis objects if most of its examples are rejected.
        return next(filter(None, (mutate(choices.draw(source), names, choices) for _ in range(_TRIES))), None)

    return _strategy(generate)
