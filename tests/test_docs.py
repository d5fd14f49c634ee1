"""The examples in the README and docs/ are run, and must print what they show.

Run as a program, this rewrites the commands' output and the field reference.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ibwire.codec.registry import SPECS

from support import IBWIRE, PCAPS, ROOT, run
from support.pages import write_files

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CONSOLE = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def replayed(page, folder):
    """Run the page's Python, and return the page with each command's output as it is now."""
    text = page.read_text()
    (folder / "pcaps").symlink_to(PCAPS)
    write_files(text, folder)
    if ">>> " in text:
        # In a process of its own, since a page may declare headers or install layers.
        done = subprocess.run([sys.executable, "-m", "doctest", page], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def replay(block):
        commands = re.findall(r"^\$ (.*)$", block[0], re.MULTILINE)
        options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return "".join(
            f"$ {line}\n{subprocess.run(line, shell=True, text=True, **options).stdout}" for line in commands
        )

    return CONSOLE.sub(replay, text)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(console|pycon)", page.read_text())], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    assert replayed(page, tmp_path) == page.read_text()


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).is_file()
        if anchor:
            titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles}


def test_the_field_reference_is_current():
    assert (ROOT / "docs/fields.md").read_text() == run(*IBWIRE, "fields", "--markdown")


def test_the_site_builds_and_its_api_reference_is_whole(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path)
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)\b[^>]*="(https?:)?//', page.read_text()), f"{page} needs a network"

    listed = set(re.findall(r'<h\d id="(ibwire[\w.]*)"', (tmp_path / "api.html").read_text()))
    modules = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    (promised,) = re.findall(r"^\| Modules .*", (ROOT / "docs/stability.md").read_text(), re.MULTILINE)
    assert set(modules) == set(re.findall(r"`(ibwire[\w.]*)`(?! as a plugin)", promised))
    for module in modules:
        public = set(importlib.import_module(module).__all__)
        if module == "ibwire.scapy":  # whose layers are made at run time
            public -= {spec.cls.__name__ for spec in SPECS.values()}
        shown = {name for name in listed - set(modules) if name.rpartition(".")[0] == module}
        assert shown == {f"{module}.{name}" for name in public} - set(modules)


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
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as scratch:
            page.write_text(replayed(page, Path(scratch)))
