"""A capture that a glob puts in the place of the output is kept, and a command's own earlier output is replaced."""

import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import ibwire
from ibwire.capture.writer import write_file

from support import IBWIRE, PCAPS, run
from support.in_process import ibwire_in_process, output_of


@pytest.fixture(autouse=True)
def captures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PCAPS / "rxe-rnr-nak.pcap", "a.pcap")
    shutil.copy(PCAPS / "rxe-rc-opcodes.pcap", "B.pcap")


@pytest.fixture
def attributes():
    try:
        os.setxattr(".", "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("needs a file system with extended attributes")


def assert_kept(name, *words):
    before, names = Path(name).read_bytes(), sorted(Path().iterdir())
    done = ibwire_in_process(*words)
    assert (done.returncode, f"{name}: cannot write" in done.stderr, "--overwrite" in done.stderr) == (2, True, True)
    assert (Path(name).read_bytes(), sorted(Path().iterdir())) == (before, names)


def count_frames(name):
    return len(list(ibwire.read(name)))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("rewrite a.pcap B.pcap", "B.pcap"),
        ("rewrite B.pcap a.pcap --anonymize", "a.pcap"),
        # Most locales sort a glob's names in this order, though their bytes do not.
        ("dissect -w a.pcap B.pcap", "a.pcap"),
    ],
)
def test_a_capture_is_replaced_only_with_overwrite(words, name):
    assert_kept(name, *words.split())
    output_of(*words.split(), "-c", 1, "--overwrite")
    assert count_frames(name) == 1


def test_a_glob_over_directories():
    for folder in "xy":
        Path(folder).mkdir()
        shutil.copy("a.pcap" if folder == "x" else "B.pcap", f"{folder}/trace.pcap")
    assert_kept("x/trace.pcap", "dissect", "-w", "x/trace.pcap", "y/trace.pcap")
    assert_kept("y/trace.pcap", "rewrite", "x/trace.pcap", "y/trace.pcap")


@pytest.mark.parametrize("command", ["topology", "decode"])
def test_a_text_input_after_o_is_kept(command):
    text = output_of("topology", PCAPS / "ibsim-irregular-diags.pcap.gz", "--format", "ibnetdiscover")
    for name in "a.txt", "b.txt":
        Path(name).write_text(text if command == "topology" else "01 0d 52 1b f9 c9")
    assert_kept("a.txt", command, "-o", "a.txt", "b.txt")
    for words in ["--overwrite"], []:
        output_of(command, "-o", "a.txt", "b.txt", *words)
    assert Path("a.txt").read_bytes() != Path("b.txt").read_bytes()


@pytest.mark.parametrize("command", [["rewrite", "a.pcap"], ["dissect", "a.pcap", "-w"]])
def test_an_earlier_output_of_the_same_input_is_replaced(attributes, command):
    for count in 3, 2, 1:
        output_of(*command, "out.pcap", "-c", count)
        assert count_frames("out.pcap") == count
        shutil.copy("B.pcap", "a.pcap")  # as when a script captures again


def test_an_output_of_another_input_is_kept():
    output_of("rewrite", "B.pcap", "out.pcap")
    assert_kept("out.pcap", "rewrite", "a.pcap", "out.pcap")


@pytest.mark.parametrize("change", [shutil.move, shutil.copy2, lambda old, new: shutil.copyfile("B.pcap", old)])
def test_an_output_that_was_moved_copied_or_changed_is_kept(change):
    output_of("rewrite", "a.pcap", "out.pcap")
    change("out.pcap", "kept.pcap")
    name = "kept.pcap" if Path("kept.pcap").exists() else "out.pcap"
    assert_kept(name, "rewrite", "a.pcap", name, "-c", 1)


def test_an_anonymized_output_does_not_become_a_plain_one(attributes):
    for words in [], ["--anonymize"], ["--anonymize"]:
        output_of("rewrite", "a.pcap", "out.pcap", *words)
    assert_kept("out.pcap", "rewrite", "a.pcap", "out.pcap")
    assert b"a.pcap" not in b"".join(os.getxattr("out.pcap", name) for name in os.listxattr("out.pcap"))


@pytest.mark.parametrize("name", ["out.pcap", "out.pcapng.gz"])
def test_without_attributes_a_file_is_replaced_if_no_byte_is_lost(name):
    Path(name).touch()  # as by mktemp
    with patch.object(os, "setxattr", side_effect=OSError, create=True):
        output_of("rewrite", "a.pcap", name, "-c", 5)
        output_of("rewrite", "a.pcap", name, "-c", 5)
        assert_kept(name, "rewrite", "a.pcap", name, "-c", 4)
    assert count_frames(name) == 5


def test_a_large_output_is_whole_or_absent():
    chunks = [bytes([number]) * size for number, size in enumerate([9, 1 << 20, 9, 1 << 20, 1 << 20, 9, 9])]
    options = {"inputs": (), "writes_capture": False, "origin": None, "overwrites": True}
    write_file("out", chunks, **options)
    assert Path("out").read_bytes() == b"".join(chunks)
    with pytest.raises(ibwire.CaptureError, match="cannot write"), limit_file_size(5 << 19):
        write_file("full", chunks, **options)
    assert sorted(each.name for each in Path().iterdir()) == ["B.pcap", "a.pcap", "out"]


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_what_no_glob_gives_needs_no_option():
    assert ibwire_in_process("rewrite", "-", "B.pcap", "-c", 2, input=Path("a.pcap").read_bytes()).returncode == 0
    assert count_frames("B.pcap") == 2
    output_of("dissect", "-r", "B.pcap", "-w", "a.pcap", "-c", 1)
    assert count_frames("a.pcap") == 1
    run("sh", "-c", '"$@" >> a.pcap', "sh", *IBWIRE, "rewrite", "B.pcap", "/dev/stdout")
    assert count_frames("a.pcap") == 3
    output_of("rewrite", "B.pcap", Path("a.pcap").absolute())
    assert count_frames("a.pcap") == 2
    Path("a.pcap").write_text("no capture")
    output_of("rewrite", "B.pcap", "a.pcap")
    assert count_frames("a.pcap") == 2
