"""Which connections are taken for storage. Every way of reading a capture must give the same answer."""

import io
from random import Random

import pytest

import ibwire
from ibwire.capture import recognition
from ibwire.capture.file_sets import FileSet, find_input_files
from ibwire.capture.files import open_frame_reader
from ibwire.capture.limits import BatchLimits
from ibwire.capture.reader import Reader
from ibwire.capture.recognition import PROTOCOLS
from ibwire.headers import VLAN
from ibwire.table.child import map_files_in_child
from ibwire.table.pipeline import read_tables

from support import PCAPS, SHARED, ibwire_command
from support.packets import write_only
from support.storage import RECORDINGS, command, completion, frames_of, path_of, send

OTHER = send(b"some other message, long enough to be any of them" * 2)


def without_queue(protocol):
    """Return "nvme" for "nvme-admin" and "nvme-io"."""
    return protocol and protocol.partition("-")[0]


def list_protocols(reader):
    for table in read_tables(reader):
        yield from (PROTOCOLS[code] for code in (bytes(len(table)) if table.storage is None else table.storage))


def read_in_batches(source, size, frames_first=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader.batches, "__defaults__", (BatchLimits(max_frames=size),))

        def read(reader):
            yield from (frame._storage for frame in reader.frames(frames_first))
            yield from list_protocols(reader)

        return list(FileSet(find_input_files(source)).map_files(read))


def write_ring(folder, packets, size):
    folder.mkdir()
    timed = [(1000 * at, packet) for at, packet in enumerate(packets)]
    for at in range(0, len(timed), size):
        ibwire.write(folder / f"{at}.pcap", timed[at : at + size])
    return folder


@pytest.fixture
def recognize(tmp_path):
    """A function that returns each packet's protocol, once frames, tables and a ring of files have agreed on it."""

    def read(packets, size=3):
        packets, folder = list(packets), tmp_path / str(len(list(tmp_path.iterdir())))
        ibwire.write(path := folder.with_suffix(".pcap"), packets)
        found = [frame._storage for frame in ibwire.read(path)]
        assert read_in_batches(path, 1 << 15) == read_in_batches(path, size) == read_in_batches(path, size, 2) == found
        ring = write_ring(folder, packets, 2 * size + 1)
        assert read_in_batches(ring, size) == read_in_batches(ring, size, len(packets)) == found
        return list(map(without_queue, found))

    return read


def packets_of(name, *, with_handshake=False):
    return [frame.packet for frame in frames_of(name) if with_handshake or not frame.packet.mad]


def expect(name, *, with_handshake=False):
    """Every SEND of a recording is storage, and so is each CM message that has private data."""
    packets = packets_of(name, with_handshake=with_handshake)
    is_storage = (each.cm_req or each.cm_rep or each.cm_rej or each.bth.opcode in (0, 4, 0x17) for each in packets)
    return [RECORDINGS[name] if each else None for each in is_storage]


@pytest.mark.parametrize("with_handshake", [True, False])
@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_recognised_from_its_first_message(name, with_handshake, recognize):
    packets = packets_of(name, with_handshake=with_handshake)
    assert recognize(packets, 300) == expect(name, with_handshake=with_handshake)


def test_no_other_reference_capture_is_taken_for_storage():
    paths = [*PCAPS.glob("*.pcap*"), *SHARED.glob("*/*.pcap")]
    for path in paths:
        with open_frame_reader(path) as reader:
            found = set(map(without_queue, list_protocols(reader))) - {None}
        assert found == {name for name in PROTOCOLS[1:] if name in path.name}, path


@pytest.mark.parametrize(
    ("packets", "expected"),
    [
        pytest.param([OTHER, command(1), OTHER], "...", id="one look-alike"),
        pytest.param([command(1)] * 3, "...", id="its copies"),
        pytest.param([command(1), OTHER, command(2), OTHER], "....", id="look-alikes among others"),
        pytest.param([command(1), command(2, qp=5)], "..", id="on two QPs"),
        pytest.param([command(1), completion(2)], "..", id="another command's completion"),
        pytest.param([completion(cid) for cid in range(40)], "." * 40, id="only 16-byte messages"),
        pytest.param([command(1), completion(1)], "nn", id="a command and its completion"),
        pytest.param([completion(1), command(1)], "nn", id="the completion first"),
        pytest.param([command(1), *[write_only()] * 30, completion(1)], f"n{'.' * 30}n", id="a slow command"),
        pytest.param([command(1), command(2)], "nn", id="one direction"),
        pytest.param([completion(1), completion(2), command(8), command(9)], "nnnn", id="a deep queue"),
        pytest.param([command(1), command(2), OTHER, command(2)], "nn.n", id="one unknown message"),
        pytest.param([command(1), command(2), OTHER, OTHER, command(3)], "nn...", id="the QP is used again"),
        pytest.param([OTHER] * 40 + [command(1), command(2)], "." * 40 + "nn", id="it was used before"),
    ],
)
def test_what_is_proof(packets, expected, recognize):
    assert "".join((name or ".")[0] for name in recognize(packets)) == expected


@pytest.mark.parametrize("with_handshake", [True, False])
def test_qps_that_are_used_again_for_another_protocol(with_handshake, recognize):
    names = ["nfs3", "nvme-errors", "iser", "srp", "nfs4"]
    packets = [packet for name in names for packet in packets_of(name, with_handshake=with_handshake)[:150]]
    assert recognize(packets, 100) == [
        one for name in names for one in expect(name, with_handshake=with_handshake)[:150]
    ]


def test_a_handshake_proves_one_message_and_the_next_handshake_ends_that(recognize):
    start = packets_of("nvme-errors", with_handshake=True)[:4]
    other = [frame.packet for frame in ibwire.read(PCAPS / "rxe-rping-ipv4.pcap", filter="cm_req or cm_rep")]
    ends = [{"ipv4.src": each.ipv4.src, "ipv4.dst": each.ipv4.dst} for each in start]
    other = [other[0].replace(ends[0]), other[1].replace(ends[1] | {"cm_rep.local_qpn": start[3].bth.dest_qp})]
    assert recognize([*start, *other, start[3]]) == ["nvme", "nvme", None, "nvme", None, None, None]


def in_vlan(packet, vlan):
    return ibwire.Packet([packet.headers[0], VLAN(id=vlan), *packet.headers[1:]]) / packet.payload


def test_a_mirrors_copies_and_other_tenants(recognize):
    packets = packets_of("nvme-errors", with_handshake=True)[:100]
    copies = [each for packet in packets for each in (packet, packet, in_vlan(packet, 7))]
    assert recognize(copies, 40) == [
        name for name in expect("nvme-errors", with_handshake=True)[:100] for _ in range(3)
    ]
    tenants = [in_vlan(each, vlan) for cid in range(3) for each, vlan in ((command(cid), 1), (OTHER, 2))]
    assert recognize(tenants) == ["nvme", None] * 3


@pytest.mark.parametrize("seed", range(6))
def test_any_mixture_reads_alike_in_every_way(seed, recognize, monkeypatch):
    monkeypatch.setattr(recognition, "RECOGNITION_FRAMES", 400)
    monkeypatch.setattr(recognition, "_COMPLETION_FRAMES", 20)
    draw, packets = Random(seed), []
    handshake = packets_of("nvme-errors", with_handshake=True)[:2]
    makers = [
        lambda qp: command(draw.randrange(3), qp),
        lambda qp: command(draw.randrange(3), qp).replace({"nvme_rw.slba": 0x7F0002}),
        lambda qp: command(draw.randrange(3), qp).replace({"nvme_namespace.nsid": 0}),
        lambda qp: completion(draw.randrange(3), qp),
        lambda qp: send(draw.randbytes(80), qp, is_reply=draw.random() < 0.5),
        lambda _: draw.choice(handshake),
    ]
    while len(packets) < 400:
        make, qp = draw.choices(makers, (2, 2, 1, 4, 4, 1))[0], draw.randrange(0x11, 0x14)
        packets += [make(qp) for _ in range(draw.choice([1, 1, 1, 2, 45]))]
    assert {"nvme", None} == set(recognize(packets, 37))


def test_state_is_bounded(monkeypatch):
    monkeypatch.setattr(recognition, "MAX_RECOGNIZED", 8)
    ibwire.write(file := io.BytesIO(), [command(cid, 2 + cid // 2) for cid in range(100)], format="pcap")
    with open_frame_reader(io.BytesIO(file.getvalue())) as reader:
        assert all(frame._storage for frame in reader.frames())
        assert len(reader.recognition.recognizer._flows) == len(reader.recognition.recognizer._tags) == 8


def test_a_child_and_workers_know_the_connections_of_earlier_files(tmp_path):
    packets = [command(1), write_only(), completion(1), write_only(), command(2), write_only(), completion(9)]
    ring = write_ring(tmp_path / "ring", packets, 2)
    found = map_files_in_child(FileSet(find_input_files(ring)), list_protocols, None)
    assert list(found) == ["nvme-io", None, "nvme", None, "nvme-io", None, "nvme"]
    done = ibwire_command(
        "export", ring, "--jobs", 1, "-e", "nvme_cmd.cid", "-e", "nvme_cqe.cid", "-o", tmp_path / "a.csv"
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "a.csv").read_text().split()[1::2] == ["1,", ",1", "2,", ",9"]


def test_a_pipe_is_recognised_as_it_goes():
    ibwire.write(file := io.BytesIO(), [command(1), completion(1), command(2)], format="pcap")
    done = ibwire_command("dissect", "-", "-Tfields", "-e_ws.col.protocol", input=file.getvalue())
    assert done.stdout.split() == [b"RoCEv2", b"NVMe", b"NVMe"]


@pytest.mark.parametrize(
    ("storage", "expected"),
    [("none", [None] * 4), ("nvme", ["nvme"] * 4), ({5: "nvme", 0x21: "none"}, ["nvme", "nvme-io", None, "nvme-io"])],
)
def test_the_keyword_overrides_it(storage, expected, tmp_path):
    ibwire.write(path := tmp_path / "a.pcap", [command(1, qp=5), command(2), completion(2), command(3)])
    assert [frame._storage for frame in ibwire.read(path, storage=storage)] == expected
    names = ibwire.scan(path, fields=["_ws.col.protocol"], storage=storage).collect().to_series()
    assert [name == "NVMe" for name in names] == list(map(bool, expected))


@pytest.mark.parametrize(
    ("rule", "count"),
    [
        ("infiniband,data", 0),
        ("infiniband,none", 0),
        ("infiniband,iser", 178),
        ("qp==0x11,none", 0),
        ("infiniband.bth.destqp==1-16,none", 178),
    ],
)
def test_the_option_overrides_it(rule, count):
    assert (
        len(ibwire_command("dissect", path_of("iser"), "-Y", "iser or iser_cm", "-d", rule).stdout.splitlines())
        == count
    )


def test_the_option_decodes_pasted_hex_and_refuses_an_unknown_protocol():
    assert "NVMe command" in ibwire_command("decode", "-d", "infiniband,nvme-rdma", bytes(command(1)).hex()).stdout
    done = ibwire_command("check", path_of("iser"), "-d", "infiniband,smb_direct")
    assert (done.returncode, "is not one of" in done.stderr) == (2, True)
