"""Names for addresses."""

import pytest

import ibwire

from support import PCAPS
from support.conversations import A, B, Tape, only, pair
from support.in_process import ibwire_in_process, output_of

LATE = PCAPS / "rxe-allreduce-late.pcap.gz"


def list_names(hosts, connection=None):
    return [end.name for end in only(Tape().writes(connection or pair()).analyze(hosts=hosts)).ends]


@pytest.mark.parametrize(
    "data",
    [
        f"# the cluster\n127.0.0.1\tlocalhost\n\n{A}  gpü1 gpu1.example  # first\n{B} gpu2\n{A} other\n".encode(),
        f"Our hosts\r\naddress;name\r\n{A};gpü1\r\n;\r\n{B};gpu2\r\n".encode("utf-8-sig"),
        f'"name","ip"\r"gpü1","{A}/24"\r"gpu2","::ffff:{B}"'.encode("utf-16"),
    ],
    ids=["hosts", "spreadsheet", "names first"],
)
def test_a_file_as_people_save_it(data, tmp_path):
    (path := tmp_path / "hosts").write_bytes(data)
    assert list_names(path) == ["gpü1", "gpu2"]


@pytest.mark.parametrize("row", ["0,GPU node 1,{}", '{} ; 0 ; "GPU node 1"'])
def test_a_cell_is_one_name_and_a_ranks_number_is_none(row, tmp_path):
    (path := tmp_path / "hosts.csv").write_text("rank,host,ip\n" + row.format(A))
    assert list_names(path) == ["GPU node 1", None]


def test_lids_and_a_mapping():
    assert list_names({"LID 7": "leaf", "lid=0x8": "other"}, pair(a=7, b=9)) == ["leaf", None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A} a\n192.0.2 b\n", "line 2: '192.0.2 b' has no IP address"),
        (f"{A}\n", "has no name"),
        (f"{A} slots=8\n", "has no name"),
        ("", "names no host"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    (path := tmp_path / "hosts").write_text(text)
    done = ibwire_in_process("analyze", LATE, "--hosts", path)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_the_first_screen_names_the_culprit_and_a_name_stays_text(tmp_path):
    (path := tmp_path / "hosts").write_text(f"{B} <b>gpu\x1b2\n")
    text = output_of("analyze", LATE, "--hosts", path, "--html", page := tmp_path / "page.html")
    assert (f"({B})" in text.splitlines()[3], "\x1b" in text, "<b>gpu" in page.read_text()) == (True, False, False)
    assert ibwire.analyze(LATE, hosts=path).findings[0].hosts == (B,)
    assert ibwire_in_process("analyze", LATE, "--hosts", path, "--html", path).returncode == 2
