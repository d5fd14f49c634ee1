"""The format of `ibnetdiscover`, read and written."""

import io
import re
from pathlib import Path

import pytest

import ibwire
from ibwire.cli.render.topology import format_ibnetdiscover, format_ibroute

from support.fabrics import (
    IRREGULAR,
    both_fabrics,
    describe_graph,
    list_fault_codes,
    list_messages,
    load_fabric,
    parse_ibnetdiscover,
)

TEXT = Path(IRREGULAR.text("ibnetdiscover")).read_text()


def read(*texts):
    return ibwire.topology(*(io.BytesIO(text.encode()) for text in texts))


def paragraphs(text, opening):
    return sorted(part.strip() for part in text.split(opening)[1:])


@both_fabrics
def test_ibnetdiscover_output_gives_its_nodes_and_links(recording):
    fabric = ibwire.topology(recording.text("ibnetdiscover"))
    assert describe_graph(fabric) == parse_ibnetdiscover(Path(recording.text("ibnetdiscover")).read_text())
    assert list_fault_codes(fabric) == {"link.slow"}
    assert [node.name for node in fabric.subvertices if node.is_local] in (["login"], ["host04"])


@both_fabrics
def test_a_sweep_is_written_as_the_tools_write_it_but_for_the_order_of_nodes(recording):
    fabric = load_fabric(recording.sweep)
    for name, writer, opening in (
        ("ibnetdiscover", format_ibnetdiscover, "\n\n"),
        ("ibroute", format_ibroute, "Unicast"),
    ):
        theirs = Path(recording.text(name)).read_text()
        assert paragraphs("\n".join(writer(fabric)), opening) == paragraphs(theirs, opening)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_grouping_full_and_other_line_ends(end):
    text = TEXT.replace("vendid", "Chassis 1 (guid 0x8f1)\nHostname: a\n\n# Spine Nodes\nvendid", 1)
    text = text.replace("[5]\t", "[5][ext 9]\t").replace("4xEDR", "4xEDR s=4 w=2 v=4").replace("\n", end)
    fabric = read(text)
    assert describe_graph(fabric) == parse_ibnetdiscover(TEXT)
    assert not list_messages(fabric, "file.unread")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_and_powershell_save_it(encoding):
    text = TEXT.replace('"sm2"', '"n\u0153ud"')
    saved = text[text.index("vendid") :].replace("\n", "\r\n").encode(encoding)
    fabric = ibwire.topology(io.BytesIO(saved))
    assert describe_graph(fabric) == parse_ibnetdiscover(text)
    assert "n\u0153ud" in [node.name for node in fabric.subvertices]
    assert not list_messages(fabric, "file.unread")


def test_two_files_show_what_changed():
    later = Path(IRREGULAR.text("after-link-down.ibnetdiscover")).read_text()
    later = later.replace("8xDDR", "1xDDR").replace("lid 20", "lid 40").replace('"sm2"', '"spare"')
    fabric = read(TEXT, later)
    assert describe_graph(fabric) == parse_ibnetdiscover(later)
    assert [
        len(list_messages(fabric, code)) for code in ("link.down", "link.rate_changed", "lid.changed", "node.renamed")
    ] == [1] * 4
    assert list_messages(read(later, TEXT), "link.up") == ["The link east[7] - west[3] came up."]


def test_nodes_behind_a_link_that_went_down_are_lost():
    kept = [
        part for part in TEXT.split("\n\n") if "=0x200000003000e00" not in part and "=0x200000003000700" not in part
    ]
    later = "\n".join(line for line in "\n\n".join(kept).splitlines() if '"tail"' not in line)
    fabric = read(TEXT, later)
    assert describe_graph(fabric) == parse_ibnetdiscover(later)
    assert list_messages(fabric, "node.lost") == ["Cut off, and left out of the graph: relic, tail."]


def test_a_cut_file_gives_a_part_and_a_warning():
    fabric = read(TEXT[:900])
    assert "file.unread" in list_fault_codes(fabric)
    assert set() < set(describe_graph(fabric)[1]) < set(parse_ibnetdiscover(TEXT)[1])


def test_a_cut_file_shows_no_change():
    line_ends = [match.end() for match in re.finditer("\n", TEXT)]
    inside_lids = [match.end() for match in re.finditer(r"lid \d(?=\d)", TEXT[: line_ends[-2]])]
    for size in line_ends[5:40:2] + inside_lids[::4]:
        for texts in ((TEXT, TEXT[:size]), (TEXT[:size], TEXT)):
            fabric = read(*texts)
            assert {finding.code for finding in fabric.findings} <= {"file.unread", "link.slow"}, size
            assert (describe_graph(fabric), "file.unread" in list_fault_codes(fabric)) == (
                parse_ibnetdiscover(TEXT),
                True,
            ), size


def test_what_is_unknown_is_not_read_back_as_down():
    part = "\n".join(format_ibnetdiscover(read(TEXT[:900])))
    assert describe_graph(read(TEXT, part)) == parse_ibnetdiscover(TEXT)


def test_a_line_past_the_limit_is_refused():
    with pytest.raises(ibwire.CaptureError, match="line 3 is longer than the limit of 4,096 characters"):
        read("#\n# Topology file\n" + "x" * 5000)
