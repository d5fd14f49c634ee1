"""The format of `ibnetdiscover`, read and written."""

import io
import re
from pathlib import Path

import pytest

import ibwire
from ibwire.cli.render.fabric.diags import ibnetdiscover_text, ibroute_text

from support.fabrics import IRREGULAR, both_fabrics, complaints, drawn, listed, recorded, said

TEXT = Path(IRREGULAR.text("ibnetdiscover")).read_text()


def read(*texts):
    return ibwire.topology(*(io.BytesIO(text.encode()) for text in texts))


def paragraphs(text, opening):
    return sorted(part.strip() for part in text.split(opening)[1:])


@both_fabrics
def test_it_is_read(recording):
    fabric = ibwire.topology(recording.text("ibnetdiscover"))
    assert drawn(fabric) == listed(Path(recording.text("ibnetdiscover")).read_text())
    assert complaints(fabric) == {"link.slow"}
    assert [node.name for node in fabric.subvertices if node.is_local] in (["login"], ["host04"])


@both_fabrics
def test_a_sweep_is_written_as_the_tools_write_it_but_for_the_order_of_nodes(recording):
    fabric = recorded(recording.sweep)
    for name, writer, opening in (("ibnetdiscover", ibnetdiscover_text, "\n\n"), ("ibroute", ibroute_text, "Unicast")):
        theirs = Path(recording.text(name)).read_text()
        assert paragraphs("\n".join(writer(fabric)), opening) == paragraphs(theirs, opening)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_grouping_full_and_other_line_ends(end):
    text = TEXT.replace("vendid", "Chassis 1 (guid 0x8f1)\nHostname: a\n\n# Spine Nodes\nvendid", 1)
    text = text.replace("[5]\t", "[5][ext 9]\t").replace("4xEDR", "4xEDR s=4 w=2 v=4").replace("\n", end)
    fabric = read(text)
    assert drawn(fabric) == listed(TEXT)
    assert not said(fabric, "file.unread")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_and_powershell_save_it(encoding):
    text = TEXT.replace('"sm2"', '"n\u0153ud"')
    saved = text[text.index("vendid") :].replace("\n", "\r\n").encode(encoding)
    fabric = ibwire.topology(io.BytesIO(saved))
    assert drawn(fabric) == listed(text)
    assert "n\u0153ud" in [node.name for node in fabric.subvertices]
    assert not said(fabric, "file.unread")


def test_two_files_show_what_changed():
    later = Path(IRREGULAR.text("after-link-down.ibnetdiscover")).read_text()
    later = later.replace("8xDDR", "1xDDR").replace("lid 20", "lid 40").replace('"sm2"', '"spare"')
    fabric = read(TEXT, later)
    assert drawn(fabric) == listed(later)
    assert [len(said(fabric, code)) for code in ("link.down", "link.rate_changed", "lid.changed", "node.renamed")] == [
        1
    ] * 4
    assert said(read(later, TEXT), "link.up") == ["The link east[7] - west[3] came up."]


def test_nodes_behind_a_link_that_went_down_are_lost():
    kept = [
        part for part in TEXT.split("\n\n") if "=0x200000003000e00" not in part and "=0x200000003000700" not in part
    ]
    later = "\n".join(line for line in "\n\n".join(kept).splitlines() if '"tail"' not in line)
    fabric = read(TEXT, later)
    assert drawn(fabric) == listed(later)
    assert said(fabric, "node.lost") == ["Cut off, and left out of the graph: relic, tail."]


def test_a_cut_file_gives_a_part_and_a_warning():
    fabric = read(TEXT[:900])
    assert "file.unread" in complaints(fabric)
    assert set() < set(drawn(fabric)[1]) < set(listed(TEXT)[1])


def test_a_cut_file_shows_no_change():
    line_ends = [match.end() for match in re.finditer("\n", TEXT)]
    inside_lids = [match.end() for match in re.finditer(r"lid \d(?=\d)", TEXT[: line_ends[-2]])]
    for size in line_ends[5:40:2] + inside_lids[::4]:
        for texts in ((TEXT, TEXT[:size]), (TEXT[:size], TEXT)):
            fabric = read(*texts)
            assert {finding.code for finding in fabric.findings} <= {"file.unread", "link.slow"}, size
            assert (drawn(fabric), "file.unread" in complaints(fabric)) == (listed(TEXT), True), size


def test_what_is_unknown_is_not_read_back_as_down():
    part = "\n".join(ibnetdiscover_text(read(TEXT[:900])))
    assert drawn(read(TEXT, part)) == listed(TEXT)


def test_a_line_past_the_limit_is_refused():
    with pytest.raises(ibwire.CaptureError, match="line 3 is longer than the limit of 4,096 characters"):
        read("#\n# Topology file\n" + "x" * 5000)
