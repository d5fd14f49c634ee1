"""The examples in the README and docs/ are run, and must print what they show.

Run as a program, this rewrites the commands' output and the field reference.
"""

import doctest
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import IBWIRE, PCAPS, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONSOLE = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def replayed(text, folder):
    """The page, with each command's output as it is now."""
    (folder / "pcaps").symlink_to(PCAPS)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def replay(block):
        commands = re.findall(r"^\$ (.*)$", block[0], re.MULTILINE)
        options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return "".join(
            f"$ {line}\n{subprocess.run(line, shell=True, text=True, **options).stdout}" for line in commands
        )

    return CONSOLE.sub(replay, text)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.name
)
def test_commands(page, tmp_path):
    assert replayed(page.read_text(), tmp_path) == page.read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if ">>> " in page.read_text()], ids=lambda page: page.name)
def test_python(page, tmp_path, monkeypatch):
    (tmp_path / "pcaps").symlink_to(PCAPS)
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 0) == (0, True)


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / target).read_text()
        headings = {
            re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in re.findall(r"^#+ (.*)", text, re.M)
        }
        assert not anchor or anchor in headings


def test_the_field_reference_is_current():
    assert (ROOT / "docs/fields.md").read_text() == run(*IBWIRE, "fields", "--markdown")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()


def test_each_capture_is_described_and_the_built_ones_are_current(tmp_path):
    described = set(re.findall(r"^\| `(.*?)`", (PCAPS / "README.md").read_text(), re.MULTILINE))
    assert described == {path.name for path in PCAPS.glob("*.pcap*")}
    run(sys.executable, PCAPS / "make.py", tmp_path)
    assert [path.read_bytes() == (PCAPS / path.name).read_bytes() for path in tmp_path.iterdir()] == [True] * 3


if __name__ == "__main__":
    (ROOT / "docs/fields.md").write_text(run(*IBWIRE, "fields", "--markdown"))
    for page in PAGES:
        with tempfile.TemporaryDirectory() as scratch:
            page.write_text(replayed(page.read_text(), Path(scratch)))
