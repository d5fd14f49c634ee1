import ipaddress
import re
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.codec.fields import Key
from ibwire.craft.anonymizer import Anonymizer, Pseudonyms
from ibwire.craft.conversion import TARGET_LINKS, LinkConverter, decapsulate
from ibwire.craft.editing import FieldSetter, repair_checksums
from ibwire.fuzzing import rdma_packets
from ibwire.headers import BTH, DETH, ERSPAN1, GRE, GRH, LRH, UDP, VXLAN, Ethernet, IPv4, Opcode

from support import PCAPS, SHARED, ibwire_command, needs_program, needs_shared, run
from support.damage import damaged_frames
from support.in_process import ibwire_in_process, output_of
from support.packets import write_only
from support.wrappers import IP_WRAPPERS, WRAPPERS

CAPTURE = PCAPS / "rxe-injected-faults.pcap"
damaged_packets = st.builds(
    lambda frame, more: ibwire.decode(frame[1], frame[0], wire_length=len(frame[1]) + more),
    damaged_frames(),
    st.sampled_from([0, 50]),
)
many = settings(max_examples=8 * settings.default.max_examples)


def rewrite_and_read(tmp_path, source, *words, command=ibwire_in_process):
    done = command("rewrite", source, tmp_path / "out.pcapng", *words)
    assert done.returncode == 0, done.stderr
    return list(ibwire.read(tmp_path / "out.pcapng"))


def get_crc_statuses(packet):
    return [packet[f"{name}.status"] for name in ("icrc", "vcrc", "lpcrc")]


def get_transport_bytes(packet):
    return bytes(packet)[packet._stack.crcs["icrc"].stop - 12 : packet.declared_length - 4 - 2 * bool(packet.lrh)]


def test_a_change_of_container_changes_nothing(tmp_path):
    source = PCAPS / "native.pcap"
    assert [frame._record for frame in rewrite_and_read(tmp_path, source)] == [
        frame._record for frame in ibwire.read(source)
    ]


def test_filter_and_set_keep_each_verdict(tmp_path):
    words = ["-Y", "ip.src == 192.0.2.1", "--set", "ip.dst=10.0.0.9", "--set", "bth.psn=0x10", "--set", "reth.va = 8"]
    frames = rewrite_and_read(tmp_path, CAPTURE, *words)
    assert [(f["ip.dst"], f["bth.psn"], f["ipv4.checksum_status"]) for f in frames] == [("10.0.0.9", 16, "good")] * 8
    assert [f["icrc.status"] for f in frames] == ["bad", *["good"] * 5, "bad", "good"]
    assert {f["icrc.status"] for f in rewrite_and_read(tmp_path, CAPTURE, "--repair")} == {"good"}


@many
@given(damaged_packets, st.integers(0, 2**24 - 1))
def test_setting_in_place_equals_replace(packet, number):
    wanted = {"bth.psn": number, "ip.src": "10.1.2.3", "ipv6.flow_label": number >> 4, "lrh.dlid": number >> 8}
    present = {name: value for name, value in wanted.items() if name in packet}
    ours = FieldSetter(f"{name}={value}" for name, value in wanted.items())(packet)
    assert (bytes(ours), ours.wire_length) == (bytes(packet.replace(present)), packet.wire_length)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("bth.opcode=uc_rdma_write_only", "bth.opcode", 0x2A),
        ("payload.data=01:02", "udp.length", 44),
        ("icrc.value=0", "icrc.value", 0),
        ("udp.checksum=0", "udp.checksum", 0),
        ("ipv4.options=01010100", "ipv4.ihl", 6),
        ("icrc.value=auto", "icrc.status", "good"),
    ],
)
def test_set_parses_each_type_of_value(text, name, value):
    assert FieldSetter([text])(ibwire.decode(ibwire.encode(write_only(), icrc=7)))[name] == value


@many
@given(damaged_packets)
def test_repair_leaves_nothing_bad(packet):
    repaired = repair_checksums(packet)
    assert get_crc_statuses(repaired) == ["good" if status == "bad" else status for status in get_crc_statuses(packet)]
    assert repaired["ipv4.checksum_status"] != "bad"


@pytest.mark.parametrize("name", [*WRAPPERS, *IP_WRAPPERS])
def test_unwrap_returns_the_inner_frame(name):
    inner = bytes(write_only())
    link, wrapped = (WRAPPERS | IP_WRAPPERS)[name](inner)
    unwrapped = bytes(decapsulate(ibwire.decode(wrapped, link)))
    if name in ("gre-ip", "erspan3-ip"):
        assert unwrapped == wrapped[:12] + inner[12:]
    elif len(ibwire.decode(wrapped, link).all("ethernet")) > 1:
        assert unwrapped.removesuffix(b"\xde\xad\xbe\xef") == inner
    else:
        assert unwrapped == wrapped


@many
@given(damaged_packets | rdma_packets().map(lambda p: ibwire.decode(bytes(p), p.link)), st.sampled_from(TARGET_LINKS))
def test_another_link_keeps_the_transport_and_the_verdict(packet, target):
    assert bytes(decapsulate(packet))[-1:] in bytes(packet)
    try:
        moved = LinkConverter(target)(packet)
    except ibwire.EncodeError:
        assert target == "native"  # whose length counts whole words, up to 8 KB
        return
    if packet.bth and (not packet.stop or packet.stop.layer != "icrc" or packet.stop.limit in ("snaplen", "frame")):
        assert moved.icrc.status == packet.icrc.status
        assert get_transport_bytes(packet).startswith(get_transport_bytes(moved))
        assert moved.icrc.status == "unchecked" or get_transport_bytes(moved) == get_transport_bytes(packet)
        assert (bool(moved.lrh), bool(moved.udp) and not moved.lrh) == (target == "native", target == "roce-v2")


@needs_shared
@needs_program("tshark")
@pytest.mark.parametrize("target", ["roce-v1", "roce-v2"])
def test_real_native_traffic_to_roce_and_back(tmp_path, target):
    source = SHARED / "public/ib-wireshark-wiki-sample.pcap"
    output_of("rewrite", source, tmp_path / "roce.pcap", "--to", target)
    psns = [run("tshark", "-r", path, "-Tfields", "-einfiniband.bth.psn") for path in (source, tmp_path / "roce.pcap")]
    assert psns[0] == psns[1]
    for before, after in zip(
        ibwire.read(source), rewrite_and_read(tmp_path, tmp_path / "roce.pcap", "--to", "native"), strict=True
    ):
        assert get_transport_bytes(after.packet) == get_transport_bytes(before.packet)
        names = ("lrh.slid", "lrh.vl", "grh")
        assert [after[name] for name in names] == [before[name] for name in names]
        # Multicast groups are numbered afresh.
        assert (
            after["lrh.dlid"] >= 0xC000
            if before["grh"] and before["lrh.dlid"] >= 0xC000
            else after["lrh.dlid"] == before["lrh.dlid"]
        )
        assert get_crc_statuses(after.packet) == ["good", "good", None]


def test_a_packet_already_on_that_link_is_copied():
    packet = ibwire.decode(WRAPPERS["vxlan"](bytes(write_only()))[1])
    assert LinkConverter("roce-v2")(packet) is packet


def test_multicast_stays_multicast():
    native = ibwire.decode(bytes(LRH(dlid=0xC005) / GRH(dgid="::ffff:239.129.1.2") / BTH()), "infiniband")
    moved = LinkConverter("roce-v2")(native)
    assert (moved.ethernet.dst, LinkConverter("native")(moved).lrh.dlid) == ("01:00:5e:01:01:02", 0xC000)


def test_a_frame_that_its_mirror_cut_unwraps_as_cut():
    cut = ibwire.decode(WRAPPERS["erspan2"](bytes(write_only(bytes(1024)))[:128])[1]).replace({"erspan.truncated": 1})
    assert (decapsulate(cut).captured_length, decapsulate(cut).wire_length) == (128, 1098)


def test_dropped_frames_and_unused_assignments_are_reported(tmp_path):
    done = ibwire_command(
        "rewrite", PCAPS / "native.pcap", tmp_path / "out", "--to", "roce-v2", "--set", "feth.placement=1"
    )
    assert (done.returncode, "left out 7 frames" in done.stderr, "no frame has feth.placement" in done.stderr) == (
        0,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--set bth.psn", "FIELD=VALUE"),
        ("--set bth.pns=1", "did you mean"),
        ("--set bth.psn=16777216", "uint24"),
        ("--set bth.opcode=WRITE", "lists its names"),
        ("--set ip.src=1.2.3", "IPv4 address"),
        ("--set frame.number=1", "cannot be set"),
        ("--set payload.data=auto", "must be bytes"),
        ("--set ipv4.options=01", "frame 1: ipv4.ihl"),
        ("--key secret", "--anonymize"),
    ],
)
def test_mistakes_leave_no_file(tmp_path, words, message):
    done = ibwire_in_process("rewrite", CAPTURE, tmp_path / "out", *words.split())
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_the_input_is_never_replaced(tmp_path):
    (tmp_path / "a").write_bytes(CAPTURE.read_bytes())
    assert ibwire_command("rewrite", tmp_path / "a", tmp_path / "a", "--repair").returncode == 2
    assert (tmp_path / "a").read_bytes() == CAPTURE.read_bytes()


class TestAnonymising:
    ADDRESSES = (
        "eth.addr",
        "ip.addr",
        "ipv6.addr",
        "arp.src.hw_mac",
        "arp.dst.proto_ipv4",
        "infiniband.grh.sgid",
        "infiniband.grh.dgid",
        "infiniband.reth.va",
        "ipoib.dgid",
        *(
            f"infiniband.cm.req.{name}"
            for name in ("prim_localgid", "prim_remotegid_ipv4", "localcaguid", "ip_cm.sip4")
        ),
        *(f"infiniband.nodeinfo.{name}guid" for name in ("systemimage", "node", "port")),
        *(f"infiniband.{name}" for name in ("sminfo.guid", "pathrecord.sgid", "pathrecord.dgid", "cm.rep.localcaguid")),
    )

    def find_secrets(self, path):
        """Yield the addresses that tshark finds, inside payloads too, and the first text of each payload."""
        words = set(
            re.split(r"[\s,]+", run("tshark", "-n", "-r", path, "-Tfields", *(f"-e{name}" for name in self.ADDRESSES)))
        )
        for word in filter(None, words):
            is_number = word.startswith("0x") or re.fullmatch(r"(..:){5}..", word)
            raw = (
                bytes.fromhex(word.removeprefix("0x").replace(":", ""))
                if is_number
                else ipaddress.ip_address(word).packed
            )
            if sum(map(bool, raw)) > 1 and len(set(raw)) > 1 and not raw.startswith(b"\x01\x80\xc2"):
                yield raw
        for frame in ibwire.read(path):
            yield from re.findall(rb"[ -~]{8,24}", frame.packet.payload)[:2]
        names = run("tshark", "-r", path, "-Tfields", "-einfiniband.nodedescription.nodestring")
        yield from (name for name in names.encode().split() if len(name) > 3 and name.isascii())

    @needs_shared
    @needs_program("tshark")
    def test_no_address_or_text_of_a_real_capture_survives(self, tmp_path):
        path = tmp_path / "all.pcapng"  # tshark starts too slowly to run once for each
        captures = [*sorted(SHARED.glob("*/*.pcap")), *sorted(PCAPS.glob("ibsim-*.pcap*"))]
        run("mergecap", "-a", "-w", path, *captures)
        assert ibwire_command("rewrite", path, tmp_path / "out.pcapng", "--anonymize", "--key", "test").returncode == 0
        before, after = list(ibwire.read(path)), list(ibwire.read(tmp_path / "out.pcapng"))
        # Frame by frame, since two records' headers side by side may spell an address that is mostly zeros.
        everything = b"|".join(frame.data for frame in after)
        # So may the small numbers in a MAD.
        but_mads = b"|".join(frame.data for frame in after if not frame.packet.mad)
        secrets = set(self.find_secrets(path))
        # Most bytes are now zeros, and no secret can tell a run of its own length from a longer one.
        zeros = bytes(max(map(len, secrets)))
        everything, but_mads = (re.sub(zeros + b"+", zeros, each) for each in (everything, but_mads))
        assert [each for each in secrets if each in (everything if len(set(each)) > 2 else but_mads)] == []
        assert not any(any(frame.packet.payload + frame.packet.trailer) for frame in after)
        names = (
            "frame.time_ns",
            "frame.len",
            "frame.cap_len",
            "frame.headers",
            "bth.psn",
            "bth.dest_qp",
            "reth.dma_length",
        )
        assert [[frame[name] for name in names] for frame in after] == [
            [frame[name] for name in names] for frame in before
        ]
        theirs, ours = ibwire.check(path), ibwire.check(tmp_path / "out.pcapng")
        assert (ours.icrc, ours.vcrc, [f.code for f in ours.findings]) == (
            theirs.icrc,
            theirs.vcrc,
            [f.code for f in theirs.findings],
        )
        refused = "_ws.malformed && (infiniband.mad || arp || lldp || icmpv6.type in {133..136})"
        assert (
            run("tshark", "-r", tmp_path / "out.pcapng", "-Y", refused)
            == run("tshark", "-r", path, "-Y", refused)
            == ""
        )

    @many
    @given(damaged_packets)
    def test_any_frame_keeps_its_verdicts_and_nothing_opaque(self, packet):
        new = Anonymizer(b"key")(packet)
        assert (get_crc_statuses(new), new.captured_length, new.wire_length) == (
            get_crc_statuses(packet),
            packet.captured_length,
            packet.wire_length,
        )
        # A header that is cut keeps its kind and size.
        assert sum(map(bool, new.payload + new.pad + new.trailer)) <= (4 if packet._truncated_header else 0)

    @given(st.binary(min_size=64, max_size=64), st.integers(0, 2**32 - 1), st.sampled_from([74, 100, 200]))
    def test_the_output_says_nothing_of_the_payload(self, payload, icrc, size):
        """Not even by way of a checksum of a cut packet, or of how wrong a CRC is."""
        one, other = (
            ibwire.decode(ibwire.encode(write_only(each), icrc=icrc ^ 0x1234567)[:size], wire_length=138)
            for each in (payload, b"x" * 64)
        )
        assert bytes(Anonymizer(b"key")(one)) == bytes(Anonymizer(b"key")(other))

    def test_a_key_repeats_the_mapping_and_comments_go(self, tmp_path):
        data = bytes(write_only())
        write_records(tmp_path / "in.pcapng", [Record(1, 5, data, len(data), "ethernet", 0, "host17.example")])
        keys = (["--key", "a"], ["--key", "a"], ["--key", "b"], [], [])
        # From one process to the next.
        frames = [
            rewrite_and_read(tmp_path, tmp_path / "in.pcapng", "--anonymize", *key, command=ibwire_command)[0]
            for key in keys
        ]
        assert (frames[0].data == frames[1].data, len({frame.data for frame in frames})) == (True, 4)
        assert {frame.comment for frame in frames} == {None}

    def test_one_host_has_one_pseudonym_and_common_keys_stay(self):
        anonymise, native = (
            Anonymizer(b"key"),
            LRH() / GRH(sgid="::ffff:192.0.2.1") / BTH(Opcode.UD_SEND_ONLY) / DETH(0x80010000),
        )
        over_ip, over_ib = (
            anonymise(ibwire.decode(bytes(write_only()))),
            anonymise(ibwire.decode(bytes(native), "infiniband")),
        )
        assert over_ib.grh.sgid == f"::ffff:{over_ip.ipv4.src}" != "::ffff:192.0.2.1"
        assert (over_ib.deth.q_key, over_ib.bth.p_key, over_ip.reth.r_key == 7) == (0x80010000, 0xFFFF, False)

    def test_text_sent_to_roces_port_goes(self):
        packet = ibwire.decode(bytes(Ethernet() / IPv4() / UDP() / b"password=hunter2 for alice"))
        assert not any(bytes(Anonymizer(b"key")(packet))[42:-4])

    def test_a_guessed_address_gives_away_no_distant_one(self):
        names = Pseudonyms(b"key")
        low, high, higher = (names.memory(address, 64) - address for address in (8, 0x7F12_0000_0000, 0x7F13_0000_1000))
        assert low != high == higher

    def test_short_values_are_mapped_one_to_one(self):
        names, kind = Pseudonyms(b"key"), Key(has_flag=True, common=(0, 127))
        mapped = [names.key(value, 8, kind) for value in range(256)]
        assert (sorted(mapped[:128]), sorted(mapped[128:])) == (list(range(128)), list(range(128, 256)))
        assert sum(new == old for old, new in enumerate(mapped)) < 16


@pytest.mark.parametrize("tunnel", [[GRE(checksum_present=1), ERSPAN1()], [UDP(), VXLAN()]], ids=["gre", "vxlan"])
def test_set_and_repair_keep_a_good_fcs_inside_a_tunnel(tunnel):
    def with_fcs(packet):
        return bytes(packet) + zlib.crc32(bytes(packet)).to_bytes(4, "little")

    def mirrored(packet):
        return ibwire.decode(with_fcs(ibwire.Packet([Ethernet(), IPv4(), *tunnel], with_fcs(packet))))

    packet = write_only()
    assert FieldSetter(["bth.psn=77"])(mirrored(packet)) == mirrored(packet.replace({"bth.psn": 77}))
    assert repair_checksums(mirrored(packet.replace(icrc=1))) == mirrored(packet)
