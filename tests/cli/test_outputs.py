"""No option that writes something else replaces a capture."""

import gzip
import shlex
from pathlib import Path

import click
import pytest
from capture.handmade import SAMPLES, pcap

from ibwire import cli
from ibwire.capture.writer import atomic_output
from ibwire.errors import CaptureError

from support import PCAPS
from support.in_process import ibwire_in_process

CAPTURE = PCAPS / "rxe-rnr-nak.pcap"
# What each command needs in order to get as far as writing. A scenario of `simulate` is refused before it runs.
ARGUMENTS = {
    "analyze": f"{CAPTURE}",
    "export": f"{CAPTURE} --format csv",
    "io": f"{CAPTURE} --format csv",
    "messages": f"{CAPTURE} --format csv",
    "stats": f"{CAPTURE} --format csv",
    "topology": f"{CAPTURE} --format text",
    "watch": "-",
    "fuzz": "--cases 1",
}
# Every path that a command takes is here, or else is held to be an output that is no capture.
INPUTS = {
    "--plugin",
    "--tap",
    "--hosts",
    "--from",
    "--replay",
    "--target",
    "words",
    "file",
    "files",
    "name",
    "names",
    "-r",
    "left",
    "right",
    "a",
    "b",
}
DIRECTORIES = {"--scratch", "--failures", "--save"}


def list_outputs(command, words=()):
    for parameter in command.params:
        name = parameter.opts[0]
        is_path = isinstance(parameter.type, click.Path | click.File) or parameter.metavar in ("OUT", "FILE", "DIR")
        writes_capture = (*words[:1], name) in (
            ("rewrite", "output"),
            ("simulate", "-o"),
            ("dissect", "-w"),
            ("decode", "-o"),
        )
        if is_path and name not in INPUTS | DIRECTORIES and not writes_capture:
            yield pytest.param(words, name, id=" ".join([*words, name]))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from list_outputs(command.get_command(context, name), (*words, name))


OUTPUTS = list(list_outputs(cli.command))


def test_the_walk_finds_the_outputs():
    assert {"analyze --html", "export -o", "topology -o", "fuzz -o", "simulate pfc --html"} <= {
        each.id for each in OUTPUTS
    }


@pytest.mark.parametrize(("words", "flag"), OUTPUTS)
@pytest.mark.parametrize("name", ["outage.pcap", "outage.csv"])
def test_no_output_replaces_a_capture(tmp_path, words, flag, name):
    (path := tmp_path / name).write_bytes(CAPTURE.read_bytes())
    done = ibwire_in_process(*words, *shlex.split(ARGUMENTS.get(words[0], "")), flag, path)
    assert (done.returncode, done.stdout, f"{path}: " in done.stderr) == (2, "", True), done.stderr
    assert path.read_bytes() == CAPTURE.read_bytes()


def test_a_glob_after_html_is_refused(tmp_path):
    paths = [tmp_path / name for name in ("a.pcap", "b.pcap")]
    for path in paths:
        path.write_bytes(CAPTURE.read_bytes())
    done = ibwire_in_process("analyze", "--html", *paths)
    assert (done.returncode, "would replace a capture" in done.stderr) == (2, True)
    assert paths[0].read_bytes() == CAPTURE.read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(pytest.param("x", content, id=name) for name, content in SAMPLES.items()),
        pytest.param("x", gzip.compress(SAMPLES["pcapng"]), id="compressed"),
        pytest.param("x", gzip.compress(CAPTURE.read_bytes())[:-40], id="compressed and cut"),
        pytest.param("x", pcap(link_type=105), id="unsupported link"),
        pytest.param("x", pcap()[:10], id="cut in its header"),
        pytest.param("x", b"snoop\0\0\0", id="another format"),
        pytest.param("x", gzip.compress(CAPTURE.read_bytes())[:20], id="compressed and cut at its start"),
        pytest.param("x.tgz", gzip.compress(bytes(257) + b"ustar" + bytes(250)), id="in a tar archive"),
        pytest.param("x.zip", b"PK\x03\x04", id="in a zip archive"),
        pytest.param("ring.pcap7", b"", id="just begun"),
    ],
)
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_capture_is_known_by_its_content_or_its_name(tmp_path, name, content, is_linked):
    (path := tmp_path / name).write_bytes(content)
    (link := tmp_path / "report.html").symlink_to(path)
    with pytest.raises(CaptureError, match="would replace a capture"), atomic_output(link if is_linked else path):
        pass
    assert path.read_bytes() == content


def test_an_earlier_output_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in ("export {} -o out.parquet", "analyze {} --html out.html", "rewrite {} out.pcap"):
        for _ in range(2):
            assert ibwire_in_process(*line.format(CAPTURE).split()).returncode == 0
    assert Path("out.html").read_text().startswith("<!")
