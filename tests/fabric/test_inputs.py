"""Directories and globs as the inputs of `topology`."""

import os
import re
import shutil
from pathlib import Path

import pytest

import ibwire
from ibwire.cli.render.topology import format_ibnetdiscover, format_ibroute

from support.fabrics import IRREGULAR
from support.in_process import ibwire_in_process

BEFORE, AFTER = (Path(IRREGULAR.text(name)) for name in ("ibnetdiscover", "after-link-down.ibnetdiscover"))
WENT_DOWN = "The link east[7] - west[3] went down."


def describe(fabric):
    findings = [(finding.code, finding.message) for finding in fabric.findings]
    return [*format_ibnetdiscover(fabric), *format_ibroute(fabric), *findings]


@pytest.mark.parametrize("pattern", ["", "/*.pcap"])
def test_the_rotated_files_of_a_sweep_give_the_fabric_of_the_whole(tmp_path, pattern):
    frames = list(ibwire.read(IRREGULAR.sweep))
    # An odd size parts queries from their replies, and the names run against time.
    for start in range(0, len(frames), 101):
        ibwire.write(tmp_path / f"{9999 - start}.pcap", frames[start : start + 101])
    (tmp_path / "opensm.log").write_text("Entering MASTER state, and more than a line of it\n")
    parts, whole = ibwire.topology(f"{tmp_path}{pattern}"), ibwire.topology(IRREGULAR.sweep)
    assert describe(parts) == describe(whole)
    ours, theirs = parts.findings[0], whole.findings[0]
    assert 9999 - int(Path(ours.files[0]).stem) + ours.frames[0] == theirs.frames[0]


@pytest.mark.parametrize("heading", [None, "by ibwire", "on Fri Dec 99"])
@pytest.mark.parametrize("pattern", ["", "/*.txt"])
def test_texts_are_read_by_their_dates_or_else_their_mtimes(tmp_path, heading, pattern):
    for name, text, mtime in (("b.txt", BEFORE.read_text(), 1000), ("a.txt", AFTER.read_text(), 2000)):
        (tmp_path / name).write_text(re.sub("generated on .*", f"generated {heading}", text) if heading else text)
        os.utime(tmp_path / name, (0, mtime if heading else 3000 - mtime))
    assert WENT_DOWN in [finding.message for finding in ibwire.topology(f"{tmp_path}{pattern}").findings]


def test_a_directorys_text_names_its_captures_nodes_and_is_never_replaced(tmp_path):
    shutil.copy(BEFORE, tmp_path / "saved.topo")
    shutil.copy(IRREGULAR.capture("link-down"), tmp_path / "event.pcap.gz")
    done = ibwire_in_process("topology", tmp_path)
    assert f"{WENT_DOWN} (frame 66 of {tmp_path}/event.pcap.gz)" in " ".join(done.stdout.split())
    assert ibwire_in_process("topology", tmp_path, "-o", tmp_path / "saved.topo").returncode == 2


def test_captures_that_overlap_must_be_named_apart(tmp_path):
    paths = [shutil.copy(IRREGULAR.sweep, tmp_path / f"{host}.pcap.gz") for host in "ab"]
    with pytest.raises(ibwire.CaptureError, match=r"b\.pcap\.gz starts before .*a\.pcap\.gz ends"):
        ibwire.topology(tmp_path)
    assert len(ibwire.topology(*paths).vertices) == len(ibwire.topology(paths[0]).vertices)


def test_captures_in_subdirectories_are_reported_unless_named(tmp_path):
    shutil.copy(BEFORE, tmp_path)
    (tmp_path / "host").mkdir()
    shutil.copy(IRREGULAR.capture("link-down"), tmp_path / "host")
    with pytest.warns(ibwire.CaptureWarning, match="skipped 1 capture in subdirectories"):
        ibwire.topology(tmp_path)
    assert ibwire_in_process("topology", tmp_path, tmp_path / "host").stderr == ""


@pytest.mark.parametrize(("pattern", "message"), [("", "there is no capture"), ("/*.pcap", "no file matches")])
def test_finding_nothing_is_an_error(tmp_path, pattern, message):
    done = ibwire_in_process("topology", f"{tmp_path}{pattern}")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
