"""What is refused, and how the message says so."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.batch import Batch
from ibwire.codec import registry
from ibwire.errors import FilterError
from ibwire.filters import Filter
from ibwire.filters.operands import MAX_OPERATIONS
from ibwire.filters.parser import MAX_LENGTH, MAX_NESTING, MAX_XORS
from ibwire.headers import ARP, Ethernet
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table

from support import PCAPS
from support.filter_table import FILTERS, OWN_FILTERS
from support.packets import write_only

FRAME = next(ibwire.read(PCAPS / "rxe-rc-opcodes.pcap"))
TABLE = Table(Batch.of([FRAME._record]), file=FRAME["frame.file"])


def refusal(text):
    with pytest.raises(FilterError) as caught:
        Filter(text)
    return str(caught.value).split("\n")


# The filter, with the place of the carets between « and », and a part of the cause.
MISTAKES = {
    "«bth.pns» == 5": "did you mean bth.psn?",
    "bth.psn == «reth.vaa»": "did you mean reth.va?",
    "«psn» == 5": "did you mean bth.psn",
    "bth.opcode == «rc_rdma_write_onyl»": "did you mean RC_RDMA_WRITE_ONLY?",
    "bth.opcode == «SEND_ONLY»": "did you mean RC_SEND_ONLY or UC_SEND_ONLY",
    "icrc.status == «wrong»": "it has good, bad, unchecked",
    'udp.checksum_status in {«"god"»}': "did you mean good?",
    "bth.psn «=» 5": "did you mean ==?",
    "bth.psn«=>»5": "did you mean >=?",
    "bth.psn «<>» 5": "did you mean !=?",
    "bth «|» reth": "did you mean ||?",
    'finding.code == «"loss.nack"»': "did you mean loss.nak?",
    "finding.code in {loss.nak, «loss.nack»}": "did you mean loss.nak?",
    "finding.severity == «eror»": "did you mean error?",
    "«icrc» == 5": "name one, such as icrc.status",
    "eth.src«[»0 == 2": "never closed",
    "eth.src«[]» == 2": "is not a range",
    "eth.src«[1..2]» == 2": "is not a range",
    "eth.src«[4-2]»": "is empty",
    "eth.src«[1:0]»": "is empty",
    "eth.src«[2--1]»": "both count from the start",
    "bth.psn«[0]» == 2": "a slice needs bytes or text, not bth.psn (uint24)",
    "frame[12:2] == «08»": "not a value of frame[12:2] (bytes[2])",
    "frame[12] == «0x100»": "not a value",
    "frame[12] «+» 1 == 9": "cannot join",
    r'frame matches «r"(a)\1"»': "no backreferences",
    'frame matches «"a(?=b)"»': "no lookahead or lookbehind",
    'frame matches «"(?<!a)b"»': "no lookahead or lookbehind",
    'frame matches «"a++"»': "possessive",
    'frame matches «"(a"»': "missing )",
    'frame.comment ~ «"(a{1000}){1000}"»': "invalid repetition size",
    "frame matches «ping»": "in quotes",
    'bth.psn «matches» "1"': "needs bytes or text",
    "«lenn»(payload.data) > 3": "did you mean len?",
    "«sqrt»(bth.psn) > 3": "there are abs, count",
    "«len»(eth, ip) > 3": "takes one argument",
    "«upper»(bth.psn) == A": "does not take bth.psn",
    "«vals»(bth.psn) == A": "does not take bth.psn",
    "«max»(bth.psn, ip.src) > 1": "cannot be compared",
    "bth.psn «/» 0 == 2": "divides by zero",
    "bth.psn == 1 «%» {2 - 2}": "divides by zero",
    "bth.psn == «5-1»": "a subtraction is written 5 - 1",
    "bth.psn * «1.5» > 2": "not a value",
    "bth.psn + «0x10000000000000001» > 2": "does not fit",
    "ip.src «+» 1 == ip.dst": "cannot join",
    "frame.len «/» frame.time_delta > 1": "cannot join",
    "bth.psn == 1 & bth.opcode «==» 3": "&& joins tests",
    "(bth.psn == 1) «&» (bth.opcode == 3)": "&& joins tests",
    "bth «&» reth": "&& joins tests",
    "bth.psn == {1«,» 2}": "a set follows 'in'",
    "ip.src«#0» == 192.0.2.1": "the outermost layer is 1",
    "ip «#» comment": "no comments",
    "«frame.len»#1 == 1": "has no layers",
    'frame.time > «"25.12.2026"»': "2026-12-25 06:15:39",
    'frame.time > «"2026-02-30"»': "not a value of frame.time",
    'frame.time > «"2026-12-25 06:15 XYZ"»': "an offset such as +01:00",
    "frame.time > «frame.time_epoch»": "cannot be compared",
    "bth.psn == «$»{bth.psn}": "no macros or field references",
    "«@»bth.psn == 1": "no raw field operator",
    "frame.time_delta «&» 1": "not frame.time_delta (seconds)",
    "udp «port» 4791": "BPF capture filter",
    "udp and host «192.0.2.1»": "BPF capture filter",
    "bth «reth»": "an operator is missing",
    "bth.psn in {1 «2»}": "separated by commas",
    "bth.psn in «(»1, 2)": "a set goes in braces",
    "bth.psn in {«}»": "was not expected",
    "bth.psn in {5..«1»}": "ends before it starts",
    "«(»bth and (reth)": "never closed",
    'frame.comment == «"»a': "never closed",
    "bth and« »": "ends too soon",
    "«1» == 1": "a field is needed",
    '«"bth.psn == 1"»': "a field is needed",
    "bth.psn == «16777216»": "holds 0 to 16777215",
    "bth.psn > «-1»": "does not fit",
    "bth.psn & «0x1000000»": "does not fit",
    "frame.time_delta > «1e10»": "does not fit",
    "bth.psn == «09»": "octal",
    "bth.psn == «true»": "not a value of bth.psn (uint24)",
    "bth.psn == «1.5»": "not a value",
    "frame.time_delta > «0.0000000001»": "finer than a nanosecond",
    "ip.src == «192.0.2»": "not a value of ip.src (IPv4 address)",
    "ip.src == «192.0.2.0/33»": "not a value",
    "ipv6.src == «192.0.2.1»": "not a value",
    "eth.src == «02:00:00»": "not a value",
    "cnp.reserved == «00:00»": "not a value of cnp.reserved (bytes[16])",
    "payload.data contains «hello»": 'as "text"',
    'pfc.quanta == «"1 2"»': "not a value",
    "infiniband.immdt == «42»": "is 4 bytes",
    r'frame.comment == «"\q"»': "bad escape",
    "bth.psn «contains» 01": "bytes or text",
    '«"a"» contains frame.comment': "a field on its left",
    "ip.src == «ipv6.src»": "cannot be compared",
    "frame.time_ns == «frame.time_epoch»": "cannot be compared",
    "payload.data «conta»\u0131ns 01": "an operator is missing",
}


@pytest.mark.parametrize(("marked", "expected"), MISTAKES.items())
def test_an_error_gives_the_cause_and_the_position(marked, expected):
    text = marked.replace("«", "").replace("»", "")
    cause, shown, carets = refusal(text)
    start, end = marked.index("«"), marked.index("»") - 1
    assert expected in cause
    assert (shown, carets) == ("    " + text, "    " + " " * start + "^" * (end - start))


def test_the_carets_allow_for_escapes_and_wide_characters():
    assert refusal('frame.comment == "\x1b日本" and\nbht')[1:] == [
        r'    frame.comment == "\x1b日本" and\nbht',
        " " * 37 + "^^^",
    ]


def test_a_long_filter_is_shown_around_the_place():
    cause, shown, carets = refusal("bth or " * 500 + "bth.pns" + " or bth" * 500)
    assert shown[carets.index("^") : len(carets)] == "bth.pns"
    assert (shown[:7], shown[-3:]) == ("    ...", "...")
    assert max(map(len, (cause, shown))) < 140


@pytest.mark.parametrize("start", ["", "bth.psn == ", "bth.opcode == ", "frame.time_delta == ", "ip.src == 1.1.1.1/"])
@pytest.mark.parametrize("character", "9z")
def test_a_long_word_is_not_repeated_whole(start, character):
    assert max(map(len, refusal(start + character * 60_000))) < 200


def test_a_filter_past_the_length_limit_is_refused():
    qps = "bth.dest_qp in {" + ", ".join(map(str, range(1, 18_000, 2))) + "}"
    assert Filter(qps.ljust(MAX_LENGTH)).matches(write_only())
    assert f"the limit is {MAX_LENGTH:,}" in refusal(qps.ljust(MAX_LENGTH + 1))[0]


def test_a_filter_past_the_nesting_limit_is_refused():
    def nested(depth):
        return "aeth or bth and not (" * depth + "bth" + ")" * depth

    assert pickle.loads(pickle.dumps(Filter(nested(MAX_NESTING)))).matches(write_only()) == (MAX_NESTING % 2 == 0)
    assert f"the limit is {MAX_NESTING}" in refusal(nested(MAX_NESTING + 1))[0]


def test_a_filter_past_the_xor_limit_is_refused():
    assert Filter("bth" + " xor aeth" * MAX_XORS).matches(write_only())
    assert f"the limit is {MAX_XORS}" in refusal("bth" + " xor aeth" * (MAX_XORS + 1))[0]


@pytest.mark.parametrize(("before", "after"), [("", " * bth.psn"), ("abs(", ")"), ("-", "")])
def test_a_filter_past_the_limit_on_operations_is_refused(before, after):
    def nested(depth):
        outer = MAX_NESTING - (MAX_OPERATIONS + 2 if after == ")" else 0)
        return "aeth or bth and not (" * outer + f"{before * depth}bth.psn{after * depth} > 1" + ")" * outer

    assert Filter(nested(MAX_OPERATIONS)).matches(FRAME)
    assert len(apply_filter(TABLE, Filter(nested(MAX_OPERATIONS)))) == 1
    assert f"the limit is {MAX_OPERATIONS}" in refusal(nested(MAX_OPERATIONS + 1))[0]


def test_repeated_fields_combine_only_up_to_a_limit(tmp_path):
    def count_both_ways(ports):
        text = " + ".join(["udp.port"] * ports) + f" == {4791 * ports}"
        yield lambda: len(list(ibwire.read(path, filter=text)))
        yield lambda: len(apply_filter(Table(Batch.of(each._record for each in ibwire.read(path))), Filter(text)))

    ibwire.write(path := tmp_path / "two.pcap", [write_only(), Ethernet() / ARP()])
    assert [count() for count in count_both_ways(13)] == [1, 1]
    for count in count_both_ways(60):
        with pytest.raises(FilterError, match="in 16,384 ways, and the limit is 10,000"):
            count()


@pytest.mark.parametrize("start", ["aeth or " * 5000, "(bth) and " * 5000, "!!" * 5000], ids=["or", "and", "not"])
def test_long_chains_do_not_recurse(start):
    assert Filter(start + "bth").matches(write_only())


def check_verdict_or_refusal(text):
    try:
        wanted = Filter(text)
    except FilterError:
        cause, shown, carets = refusal(text)
        assert (cause + shown).isprintable()
        assert set(carets.lstrip()) == {"^"}
    else:
        assert wanted.matches(FRAME) == len(apply_filter(TABLE, wanted))


fields = st.sampled_from(
    sorted({str(entry.form): entry.name for entry in registry.iter_named_values(with_analysis=False)}.values())
)
words = st.sampled_from(sorted({word for text in [*FILTERS, *OWN_FILTERS] for word in text.split()}))
values = words | fields | st.text("019afx:.-/e", min_size=1) | st.text('\\xuU09\0\udc80\ud800"é').map('"{}"'.format)
shapes = st.sampled_from(
    [
        *("{} == {}", "{1} < {0}", "{} contains {}", "{} matches {}", "{} & {}", "{} & {} != {}", "{} in {{{}..{}}}"),
        *("{} - {} > {}", "{1} / {0} == {2}", "{}[1:2] == {}", "{}[-3:] & {}", "{}#1 == {}", "max({}, {}) == {}"),
        *(f"{name}({{}}) == {{}}" for name in ("len", "count", "abs", "upper", "string", "hex", "vals")),
    ]
)
often = settings(max_examples=6 * settings().max_examples)


@given(st.text())
def test_any_text_gives_a_result_or_filter_error(text):
    check_verdict_or_refusal(text)


@often
@given(st.lists(words | st.sampled_from("(){}[]#-*/&!,=\"'\\"), max_size=8), st.sampled_from(["", " "]))
def test_any_words_give_a_result_or_filter_error(parts, space):
    check_verdict_or_refusal(space.join(parts))


@often
@given(shapes, fields, values, values)
def test_any_field_with_any_values_gives_a_result_or_filter_error(shape, field, first, second):
    check_verdict_or_refusal(shape.format(field, first, second))
