"""What a file records beside its packets: drop counts, the FCS and its flags, comments; and files joined by `cat`."""

import gzip
import io
import zlib
from itertools import product
from struct import pack

import pytest
from capture.handmade import BIG, FRAME, LITTLE, SAMPLES, SECONDS, erf, pcap

import ibwire
from ibwire.capture.reader import open_capture, read_records
from ibwire.craft import Connection, End
from ibwire.headers import ERSPAN3, GRE, Ethernet, IPv4

from support import PCAPS, SHARED, needs_program, needs_shared, run
from support.in_process import ibwire_in_process

ROCE = [each.data for each in ibwire.read(PCAPS / "rxe-rc-opcodes.pcap")]


def with_fcs(frame, error=0):
    return frame + pack("<I", zlib.crc32(frame) ^ error)


def count(blocks, code, value):
    return code, pack(blocks.order + "Q", value)


def statistics(blocks, *options):
    return blocks.block(5, pack(blocks.order + "3I", 0, *divmod(SECONDS * 10**6, 2**32)) + blocks.options(options))


def findings(content, code):
    return [each for each in ibwire.analyze(io.BytesIO(content)).findings if each.code == code]


def uc_stream(native=False, qpn=18):
    ends = (1, 2) if native else ("192.0.2.1", "192.0.2.2")
    connection = Connection(End(ends[0], 17), End(ends[1], qpn), service="UC")
    return [bytes(connection.send(bytes(64))[0]) for _ in range(30)]


def dropping(form, drops_at, total=None, blocks=LITTLE):
    """A stream that lacks PSNs 10 to 19. `drops_at` has a count for some PSNs."""
    kept = [(psn, data) for psn, data in enumerate(uc_stream("erf" in form)) if not 10 <= psn < 20]
    if "erf" in form:
        records = [erf(data, lost=drops_at.get(psn, 0)) for psn, data in kept]
        return b"".join(records) if form == "erf" else pcap(*records, link_type=197)
    body = b"".join(blocks.enhanced(data, count(blocks, 4, drops_at.get(psn, 0))) for psn, data in kept)
    end = b"" if total is None else statistics(blocks, count(blocks, 5, total - 1), count(blocks, 7, 1))
    return blocks.section() + blocks.interface() + body + end


class TestDrops:
    @pytest.mark.parametrize(
        "content",
        [
            *(dropping(form, {20: 10}) for form in ("pcapng", "erf", "erf-in-pcap")),
            dropping("pcapng", {20: 10}, total=10, blocks=BIG),
            dropping("pcapng", {}, total=10),
        ],
        ids=["pcapng", "erf", "erf-in-pcap", "both counts", "statistics alone"],
    )
    def test_explain_a_gap(self, content):
        report = ibwire.analyze(io.BytesIO(content))
        assert {each.code for each in report.findings} == {"capture.gap", "capture.dropped"}
        assert report.files[0].dropped == ibwire.check(io.BytesIO(content)).files[0].dropped == 10

    @pytest.mark.parametrize(("drops_at", "total"), [({20: 3}, None), ({5: 10}, None), ({5: 10}, 10), ({}, 9)])
    def test_that_are_too_few_or_elsewhere_do_not(self, drops_at, total):
        content = dropping("pcapng", drops_at, total)
        assert (len(findings(content, "psn.gap")), findings(content, "capture.gap")) == (1, [])

    def test_explain_each_missing_packet_once(self):
        streams = zip(uc_stream(), uc_stream(qpn=19), strict=True)
        body = b"".join(LITTLE.enhanced(data) for psn, both in enumerate(streams) if psn != 7 for data in both)
        for total, code in ((1, "psn.gap"), (2, "capture.gap")):
            content = LITTLE.section() + LITTLE.interface() + body + statistics(LITTLE, count(LITTLE, 5, total))
            assert [each.connections for each in findings(content, code)] == [(1, 2)]

    def test_of_another_file_or_interface_explain_nothing(self, tmp_path):
        other = LITTLE.section() + LITTLE.interface() + LITTLE.enhanced(FRAME, ticks=2 * SECONDS * 10**6)
        parts = [dropping("pcapng", {}), other + statistics(LITTLE, count(LITTLE, 5, 10))]
        for name, content in zip("ab", parts, strict=True):
            (tmp_path / name).write_bytes(content)
        for source in (tmp_path, io.BytesIO(b"".join(parts))):
            assert {each.code for each in ibwire.analyze(source).findings} == {"psn.gap", "capture.dropped"}

    def test_are_unknown_where_the_file_has_no_count(self):
        assert ibwire.check(PCAPS / "native.pcap").files[0].dropped is None

    def test_a_colour_is_no_loss_counter(self):
        assert [each.drops for each in read_records(io.BytesIO(erf(bytes(2) + FRAME, 11, wlen=61, lost=9)))] == [0]

    @needs_program("tshark")
    def test_are_what_tshark_reads(self, tmp_path, tshark):
        (path := tmp_path / "x").write_bytes(dropping("pcapng", {5: 2, 20: 10}))
        ours = ibwire.scan(path, fields=["frame.drop_count"]).collect().to_series().fill_null(0).to_list()
        assert ours == [drops for (drops,) in tshark(path, "frame.drop_count")]


def pcapng(frames, *interface_options, flags=0):
    options = [(2, pack("<I", flags))] * bool(flags)
    return (
        LITTLE.section()
        + LITTLE.interface(1, *interface_options)
        + b"".join(LITTLE.enhanced(each, *options) for each in frames)
    )


GOOD, WRONG = with_fcs(ROCE[0]), with_fcs(ROCE[1], 1)


class TestFcs:
    @pytest.mark.parametrize(
        ("content", "frames"),
        [
            pytest.param(pcapng([WRONG], (13, b"\x20")), (1,), id="the interface has one, in bits"),
            pytest.param(pcapng([GOOD, WRONG], (13, b"\x04")), (2,), id="in bytes"),
            pytest.param(pcapng([WRONG], flags=4 << 5), (1,), id="the packet has one"),
            pytest.param(pcap(WRONG, link_type=0x24000001), (1,), id="the pcap has one"),
            pytest.param(pcapng(ROCE[:1], flags=1 << 24), (1,), id="flagged and not stored"),
            pytest.param(erf(bytes(2) + ROCE[0], 2, wlen=len(ROCE[0]), flags=0x14), (1,), id="flagged in ERF"),
            pytest.param(pcap(GOOD, WRONG, GOOD, ROCE[2]), (2,), id="undeclared, among good ones"),
            pytest.param(pcap(bytes(Ethernet() / IPv4() / GRE() / ERSPAN3(bso=3) / ROCE[0])), (1,), id="by a mirror"),
            pytest.param(pcap(WRONG, WRONG), (), id="a timestamp in its place"),
            pytest.param(pcap(GOOD, GOOD, ROCE[0] + bytes(4)), (), id="padding"),
            pytest.param(pcapng([GOOD], (13, b"\x20")), (), id="good"),
        ],
    )
    def test_a_wrong_or_flagged_one_is_an_error(self, content, frames):
        report = ibwire.check(io.BytesIO(content))
        assert [(each.code, each.frames) for each in report.findings] == [("fcs.bad", frames)] * bool(frames)
        assert report.ok == (not frames)

    @needs_shared
    def test_on_a_file_from_another_tool(self):
        assert [each.frames for each in findings((SHARED.parent / "cases/bad-fcs.pcapng").read_bytes(), "fcs.bad")] == [
            (6,)
        ]

    @pytest.mark.parametrize(
        ("options", "frames"),
        [("", (2,)), ("--set bth.psn=5", (2,)), ("--to native", (2,)), ("--anonymize", (2,)), ("--repair", ())],
    )
    @pytest.mark.parametrize("declared", [[(13, b"\x20")], []])
    def test_rewrite_keeps_the_verdict(self, tmp_path, options, frames, declared):
        (tmp_path / "in").write_bytes(pcapng([GOOD, WRONG, GOOD], *declared))
        ibwire_in_process("rewrite", tmp_path / "in", out := tmp_path / "out.pcapng", *options.split())
        assert [each.frames for each in findings(out.read_bytes(), "fcs.bad")] == [frames] * bool(frames)


@pytest.mark.parametrize(("erf_type", "name"), [(22, "rxe-rping-ipv4.pcap"), (23, "rxe-rping-ipv6.pcap")])
def test_erf_records_of_bare_ip_are_decoded(erf_type, name):
    packets = [each.data[14:] for each in ibwire.read(PCAPS / name, filter="bth and not vlan")]
    packets += [each.data[18:] for each in ibwire.read(PCAPS / name, filter="bth and vlan")]
    assert ibwire.check(io.BytesIO(b"".join(erf(each, erf_type) for each in packets))).icrc.good == len(packets) > 0


@needs_shared
def test_erf_records_of_ipv4_from_another_tool_are_decoded():
    assert ibwire.check(SHARED.parent / "cases/ipv4.erf").icrc.good == 44


class TestJoinedFiles:
    FOLLOWERS = (
        pcap(),
        pcap(FRAME, order=">", magic=0xA1B23C4D),
        *(SAMPLES[each] for each in SAMPLES if each != "erf"),
    )

    @staticmethod
    def packets(content):
        return [(each.time_ns, each.data, each.link) for each in read_records(io.BytesIO(content))]

    @pytest.mark.parametrize(("first", "second"), list(product(SAMPLES, range(len(FOLLOWERS)))))
    @pytest.mark.parametrize("pack_up", [bytes, gzip.compress])
    def test_give_the_frames_of_each(self, first, second, pack_up):
        parts = [SAMPLES[first], self.FOLLOWERS[second], SAMPLES["pcap"]]
        joined = b"".join(map(pack_up, parts))
        expected = [packet for part in parts for packet in self.packets(part)]
        assert self.packets(joined) == expected
        table = ibwire.scan(io.BytesIO(joined), fields=["frame.number", "frame.time_ns"]).collect()
        assert table.rows() == [(number, time_ns) for number, (time_ns, _, _) in enumerate(expected, 1)]

    def test_a_timestamp_may_equal_a_magic_number(self):
        assert len(self.packets(pcap() + pack("<4I", 0x4D3CB2A1, 0, 0, 0) * 2)) == 2

    def test_a_later_file_that_cannot_be_read_is_named(self, outcome):
        records, error = outcome(io.BytesIO(SAMPLES["pcap"] + pcap(FRAME, link_type=105)))
        assert (len(records), "frame 4: link type 105" in str(error)) == (3, True)


def section(blocks, comment):
    return blocks.block(0x0A0D0D0A, pack(blocks.order + "IHHq", 0x1A2B3C4D, 1, 0, -1) + blocks.options([(1, comment)]))


class TestRewrite:
    @pytest.fixture
    def source(self, tmp_path):
        packets = [BIG.enhanced(ROCE[0], (1, b"the first")), BIG.enhanced(ROCE[1], count(BIG, 4, 7))]
        start = section(BIG, b"outage 12") + BIG.interface(1, (2, b"mlx5_0"), (1, b"leaf 3"))
        end = statistics(BIG, count(BIG, 4, 100), count(BIG, 5, 9), (1, b"by dumpcap"))
        (path := tmp_path / "in.pcapng").write_bytes(b"".join([start, *packets, end, section(LITTLE, b"later")]))
        return path

    @pytest.mark.parametrize("options", ["", "--set bth.psn=5"])
    def test_keeps_comments_names_and_statistics(self, source, options):
        done = ibwire_in_process("rewrite", source, out := source.with_name("out.pcapng"), *options.split())
        with open_capture(source) as before, open_capture(out) as after:
            assert [each[5:] for each in after.records()] == [each[5:] for each in before.records()]
            assert (after.metadata, after.metadata.drops, done.stderr) == (before.metadata, 9, "")

    @needs_program("capinfos")
    def test_wireshark_reads_them(self, source, tshark):
        ibwire_in_process("rewrite", source, out := source.with_name("out.pcapng"))
        about = run("capinfos", out)
        assert [each for each in ("outage 12", "mlx5_0", "leaf 3", "stat entries = 1") if each not in about] == []
        assert tshark(out, "frame.comment", "frame.drop_count") == [("the first", ""), ("", 7)]

    @pytest.mark.parametrize("form", ["pcapng", "erf"])
    def test_keeps_the_count_of_a_frame_that_it_filters_out(self, tmp_path, form):
        (tmp_path / "in").write_bytes(dropping(form, {20: 10}))
        ibwire_in_process("rewrite", tmp_path / "in", tmp_path / "out.pcapng", "-Y", "bth.psn != 20")
        assert ibwire.check(tmp_path / "out.pcapng").files[0].dropped == 10

    def test_keeps_erf_loss_counters_in_pcap(self, tmp_path):
        (tmp_path / "in").write_bytes(dropping("erf", {20: 10}))
        assert ibwire_in_process("rewrite", tmp_path / "in", tmp_path / "out.pcap").stderr == ""
        assert ibwire.check(tmp_path / "out.pcap").files[0].dropped == 10

    def test_says_what_pcap_cannot_hold(self, source):
        done = ibwire_in_process("rewrite", source, source.with_name("out.pcap"))
        assert "left out the input's comments and drop counts; pcapng keeps them" in done.stderr

    def test_drops_them_to_anonymise(self, source):
        ibwire_in_process("rewrite", source, out := source.with_name("out.pcapng"), "--anonymize")
        assert [
            each for each in (b"outage", b"mlx5", b"leaf", b"first", b"dumpcap", b"later") if each in out.read_bytes()
        ] == []
        assert ibwire.check(out).files[0].dropped is None
