"""What a filter becomes, and what tshark can give no second opinion on."""

import decimal
import operator
import re
import sys
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.filters import Filter
from ibwire.filters.ranges import BEYOND
from ibwire.filters.tree import And, Arithmetic, Comparison, Constant, Field, Holds, InRanges, Not, Or, Present
from ibwire.headers import BTH, GRH, LRH

from support import PCAPS, ROOT, run
from support.packets import write_only

MAX_PSN = 2**24 - 1
BTH_, RETH_, AETH_ = (Present(Field(name)) for name in ("bth", "reth", "aeth"))
PSN = Field("bth.psn")


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("bth or reth and not aeth", Or((BTH_, And((RETH_, Not(AETH_)))))),
        ("((bth)) or reth or aeth", Or((BTH_, RETH_, AETH_))),
        ("icrc", Present(Field("icrc.status"))),
        ("finding", Present(Field("finding.code"))),
        ("bth.psn != 5", InRanges(PSN, ((-BEYOND, 4), (6, BEYOND)), True)),
        ("bth.psn !== 2 * 3 - 1", InRanges(PSN, ((-BEYOND, 4), (6, BEYOND)), False)),
        ("bth.psn in {9, 1..3, 2..5, 6}", InRanges(PSN, ((1, 6), (9, 9)), False)),
        ("bth.psn & 6", Holds(Arithmetic(operator.and_, (PSN, Constant(6))))),
        ("sll.pkttype > 300", InRanges(Field("sll.pkttype"), ((301, BEYOND),), False)),
        ("frame.time_delta <= -1.000000001", InRanges(Field("frame.time_delta"), ((-BEYOND, -1000000001),), False)),
        ("frame.time_ns > -2", InRanges(Field("frame.time_ns"), ((-1, BEYOND),), False)),
        ("bth.psn != reth.va", Holds(Comparison(operator.ne, (PSN, Field("reth.va"))), True)),
    ],
)
def test_text_parses_to_the_expected_tree(text, tree):
    assert Filter(text).tree == tree


@pytest.mark.parametrize("text", ["", " \n\xa0"])
def test_an_empty_filter_matches_everything(text):
    assert Filter(text).matches(ibwire.decode(b""))


@pytest.mark.parametrize(
    "pasted",
    [
        "bth\xa0and\u202faeth.kind\u2003==\u200b nak",
        "\ufeffbth and\r\n\taeth.kind == nak\n",
        "bth \\\n and aeth.kind == nak",
        "bth and aeth.kind == \u201cNAK\u201d",
        "bth and aeth.kind == \u201eNAK\u201c",
        "bth and aeth.kind == \u2018NAK\u2019",
    ],
)
def test_pasted_text_parses_like_typed_text(pasted):
    assert Filter(pasted).tree == Filter("bth and aeth.kind == 3").tree


@pytest.mark.parametrize(
    ("literal", "payload"),
    [
        (r'"a\"\\\n\x00\377"', b'a"\\\n\x00\xff'),
        (r'r"a\n"', b"a\\n"),
        ('"\u201c\xe9\xa0\u201d"', "\u201c\xe9\xa0\u201d".encode()),
        (r'"\u00e9"', "\xe9".encode()),
        ("0x0a0b", b"\n\x0b"),
        (":0a-0b.0c", b"\n\x0b\x0c"),
    ],
)
def test_a_bytes_literal_matches_exactly_its_payload(literal, payload):
    wanted = Filter(f"payload.data == {literal}")
    assert (wanted.matches(write_only(payload)), wanted.matches(write_only(payload + b"!"))) == (True, False)


def test_all_in_a_set_lets_each_occurrence_match_another_member():
    packet = write_only().replace({"udp.src_port": 50000})
    assert Filter("all udp.port in {4791, 50000}").matches(packet)
    assert not Filter("all udp.port in {4791, 50001}").matches(packet)


def test_addresses_are_ordered_as_numbers():
    assert Filter("grh.sgid < grh.dgid").matches(LRH() / GRH(sgid="fe80::9", dgid="fe80::10") / BTH())


def test_a_header_that_is_cut_is_absent():
    data = bytes(write_only())
    cut = ibwire.decode(data[:50], wire_length=len(data))
    assert Filter("udp and not bth.opcode and stop.layer == bth and not icrc.status == good").matches(cut)


def test_a_status_selects_the_damaged_frames():
    wanted = Filter("icrc.status == bad")
    assert [frame.number for frame in ibwire.read(PCAPS / "rxe-injected-faults.pcap") if wanted.matches(frame)] == [
        1,
        12,
    ]


def test_times_are_exact_whatever_the_decimal_context():
    frame = next(ibwire.read(PCAPS / "native.pcap"))
    with decimal.localcontext(prec=3):
        assert Filter(f"frame.time_epoch == {frame.time_ns // 10**9}.{frame.time_ns % 10**9:09}").matches(frame)


psns = st.integers(0, 12) | st.integers(MAX_PSN - 2, MAX_PSN)


@given(psns, st.sampled_from(["eq", "ne", "lt", "le", "gt", "ge"]), psns, psns)
def test_comparisons_agree_with_pythons(psn, relation, mask, number):
    packet, compare = write_only(psn=psn), getattr(operator, relation)
    assert Filter(f"bth.psn {relation} {number}").matches(packet) == compare(psn, number)
    assert Filter(f"{number:#x} {relation} bth.psn & {mask:#b}").matches(packet) == compare(number, psn & mask)


@given(st.lists(st.tuples(psns, psns).map(sorted), min_size=1), psns)
def test_sets_agree_with_pythons(ranges, psn):
    wanted = Filter(f"bth.psn in {{{', '.join(f'{low}..{high}' for low, high in ranges)}}}")
    assert wanted.matches(write_only(psn=psn)) == any(low <= psn <= high for low, high in ranges)


@given(st.lists(st.booleans(), min_size=2, max_size=9))
def test_xor_is_parity(truths):
    text = " xor ".join("bth" if truth else "aeth" for truth in truths)
    assert Filter(text).matches(write_only()) == (sum(truths) % 2 == 1)


@given(st.sampled_from([0, 1, 7, 2**63 - 1, 2**63, 2**64 - 1]), st.integers(-(2**64), 2**64).filter(bool))
def test_arithmetic_is_exact_and_division_rounds_towards_zero(va, number):
    packet, quotient = write_only().replace({"reth.va": va}), int(Fraction(va, number))
    results = {"+": va + number, "-": va - number, "*": va * number, "/": quotient, "%": va - quotient * number}
    for symbol, result in results.items():
        assert Filter(f'string(reth.va {symbol} {number}) == "{result}"').matches(packet)


def test_a_division_by_a_field_that_is_zero_has_no_result():
    assert Filter("bth.psn == 0 and not 8 / bth.psn >= 0 and not 8 % bth.psn >= 0").matches(write_only(psn=0))


def test_a_pattern_that_backtracking_would_never_finish():
    packet = write_only(b"a" * 4000 + b"!")
    assert (Filter('payload matches "^(a+)+$"').matches(packet), Filter('payload ~ "^(A+)+!$"').matches(packet)) == (
        False,
        True,
    )


@pytest.mark.parametrize("pattern", [r"\xde", r"\x{de}", r"\336", r"[\xd0-\xdf]", r"[]\xde]"])
def test_a_byte_past_ascii_has_no_other_case(pattern):
    wanted = Filter(f'payload matches r"^A{pattern}+$"')
    assert (wanted.matches(write_only(b"a\xde\xde")), wanted.matches(write_only(b"a\xde\xfe"))) == (True, False)


class Findings:
    """Stands in for a frame that is evidence of two findings."""

    def all(self, name):
        return {"finding.code": ["loss.nak", "capture.cut"], "finding.severity": ["warning", "info"]}[name]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("finding.code == loss.nak", True),
        ("capture.cut == finding.code", True),
        ('finding.code != "loss.nak"', False),
        ("finding.code in {pad.bad, capture.cut}", True),
        ("finding.code contains loss.n", True),
        ("finding.code == finding.severity", False),
        ("finding.severity == error", False),
        ("count(finding.code) == 2", True),
    ],
)
def test_a_field_with_choices_takes_them_bare_or_quoted(text, expected):
    assert Filter(text).matches(Findings()) == expected


def test_names_has_all_that_a_filter_reads():
    text = """rdma or max(1, rdma.acked_in - frame.number) > count(finding.code) or bth[0] == data[0] or ip#2
        or not upper(finding.severity) ~ "E" or frame.len in {1..rdma.repeat_of} or pfc.quanta > len(frame)"""
    names = "rdma.connection rdma.acked_in frame.number finding.code bth data.data ip finding.severity frame.len"
    assert Filter(text).names == {*names.split(), "rdma.repeat_of", "pfc.quanta"}


def test_the_everyday_filters_of_the_manual_parse():
    table = (ROOT / "docs/reference/filters.md").read_text().split("## Everyday filters")[1].split("##")[0]
    assert len([Filter(text) for text in re.findall("`(.+?)`", table)]) >= 21


def test_lark_is_imported_by_the_first_filter_and_numpy_never():
    script = """if True:
        import sys, ibwire.filters
        print("lark" in sys.modules)
        ibwire.filters.Filter("bth.psn == 1")
        print("lark" in sys.modules, "numpy" in sys.modules or "re2" in sys.modules)
    """
    assert run(sys.executable, "-c", script).split() == ["False", "True", "False"]


def test_the_frames_fields_are_known_before_a_capture_is_read():
    program = "from ibwire.filters import Filter; print(*sorted(Filter('frame.number > 1 or rdma.gap').names))"
    assert run(sys.executable, "-c", program) == "frame.number rdma.gap\n"
