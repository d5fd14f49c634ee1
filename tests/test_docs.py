"""The examples in the README and docs/ are run, and must print what they show.

Run as a program, this rewrites the generated reference pages, and the commands' output in the pages named, or in all.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pytest

from ibwire import cli
from ibwire.codec.registry import SPECS
from ibwire.findings.catalogue import write_reference

from support import IBWIRE, PCAPS, ROOT, run
from support.pages import write_files

DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
CONSOLE = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)

COMMANDS_INTRODUCTION = """\
# Commands

This page is generated from each command's `--help`. [The command line](command-line.md) describes what the commands
have in common, such as the exit status."""

API_INTRODUCTION = """\
# API

This page is generated from the list of public modules in [Stability](stability.md). The site shows each module's
docstrings here; in a clone, `help(ibwire.craft)` shows the same text. [Connections](connections.md#the-report)
describes the attributes of a report, and [Fields](fields.md) the fields of each header."""
API_OPTIONS = {
    "ibwire.headers": "merge_init_into_class: false",
    "ibwire.scapy": "members: [CNPPadding, CNP_OPCODE, ERF, cnp, from_scapy, install, opcode, to_scapy, uninstall]",
}


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def list_promised_modules():
    (row,) = re.findall(r"^\| Modules .*", (REFERENCE / "stability.md").read_text(), re.MULTILINE)
    return re.findall(r"`(ibwire[\w.]*)`(?! as a plugin)", row)


def format_help(command, name, parent=None):
    """Yield a section with the command's help, and then one for each of its subcommands."""
    context = click.Context(command, parent, name, terminal_width=100, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            yield from format_help(command.get_command(context, each), each, context)


def format_commands():
    return "\n\n".join([COMMANDS_INTRODUCTION, *format_help(cli.command, "ibwire")]) + "\n"


def generate_commands():
    # In a process of its own, since loading the scenarios of `simulate` registers their headers.
    program = "import sys; sys.path.append('tests'); import test_docs; print(test_docs.format_commands(), end='')"
    return run(sys.executable, "-c", program, cwd=ROOT)


def generate_api():
    options = {module: f"\n    options:\n      {option}" for module, option in API_OPTIONS.items()}
    sections = [f"::: {module}{options.get(module, '')}" for module in list_promised_modules()]
    return "\n\n".join([API_INTRODUCTION, *sections]) + "\n"


GENERATORS = {
    REFERENCE / "commands.md": generate_commands,
    REFERENCE / "fields.md": lambda: run(*IBWIRE, "fields", "--markdown"),
    REFERENCE / "findings.md": lambda: "\n".join(write_reference()) + "\n",
    REFERENCE / "api.md": generate_api,
}


def run_examples(page, folder):
    """Run the page's Python, and return the page with each command's output as it is now."""
    text = page.read_text()
    (folder / "pcaps").symlink_to(PCAPS)
    (folder / "examples").symlink_to(ROOT / "examples")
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


@for_each([page for page in PAGES if re.search("```(console|pycon)", page.read_text())])
def test_examples_print_what_they_show(page, tmp_path):
    if "$ python examples/" in page.read_text() and not shutil.which("iverilog"):
        pytest.skip("needs iverilog on the PATH")
    assert run_examples(page, tmp_path) == page.read_text()


@for_each([*PAGES, ROOT / "fuzz/README.md", PCAPS / "README.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles}


@for_each(GENERATORS)
def test_generated_pages_are_current(page):
    assert page.read_text() == GENERATORS[page](), "run python tests/test_docs.py"


@for_each(sorted(set(DOCS.glob("*.md")) - {DOCS / "internals.md"}))
def test_chapters_are_short(page):
    assert len(page.read_text().split()) < 1200, "move details to docs/reference"


@pytest.mark.parametrize(("index", "folder"), [(ROOT / "README.md", DOCS), (REFERENCE / "index.md", REFERENCE)])
def test_tables_of_contents_list_every_page(index, folder):
    linked = {index.parent / name for name in re.findall(r"^\|.*?\]\(([\w/.-]+)\)", index.read_text(), re.MULTILINE)}
    assert set(folder.glob("*.md")) - linked - {index} == set()


def test_files_named_in_contributing_exist():
    paths = re.findall(r"`((?:src|tests|docs)/[\w/.*-]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert paths
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_site_builds_and_its_api_reference_is_whole(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path)
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)\b[^>]*="(https?:)?//', page.read_text()), f"{page} needs a network"

    listed = set(re.findall(r'<h\d id="(ibwire[\w.]*)"', (tmp_path / "reference/api.html").read_text()))
    modules = list_promised_modules()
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
    for page, generate in GENERATORS.items():
        page.write_text(generate())
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as scratch:
            page.write_text(run_examples(page, Path(scratch)))
