"""docs/reference/plugins.md is the test: its file is written out, and its examples run in processes of their own."""

import os
import re
import sys

import pytest

from support import IBWIRE, PCAPS, ROOT, ibwire_command, run
from support.pages import write_files

PAGE = ROOT / "docs/reference/plugins.md"


@pytest.fixture
def folder(tmp_path):
    write_files(PAGE.read_text(), tmp_path)
    return tmp_path


def install(folder, module):
    (group,) = re.findall(r'entry-points\."(.*)"', PAGE.read_text())
    (folder / "acme-1.dist-info").mkdir()
    (folder / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (folder / "acme-1.dist-info/entry_points.txt").write_text(f"[{group}]\nacme = {module}\n")
    return os.environ | {"PYTHONPATH": str(folder)}


def test_an_installed_plugin_loads_from_its_entry_point(folder):
    environment = install(folder, "acme")
    assert "acme.cookie" in run(*IBWIRE, "fields", "acme", env=environment)
    assert run(sys.executable, "-Werror", "-c", "import acme; print(acme.ACME_PROBE)", env=environment) == "192\n"


def test_a_broken_entry_point_does_not_stop_the_import(folder):
    done = ibwire_command("dissect", PCAPS / "pauses.pcap", env=install(folder, "missing"))
    assert (done.returncode, "ibwire plugin acme: ModuleNotFoundError" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("size=12", "size=11"), "line 8: TypeError: the fields of acme take 96 bits"),
        (("0xC0", "4"), "is taken"),
        (("class", "clas"), "SyntaxError"),
    ],
)
def test_a_broken_file_is_named(folder, change, message):
    (folder / "acme.py").write_text((folder / "acme.py").read_text().replace(*change))
    done = ibwire_command("--plugin", folder / "acme.py", "fields")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("declared", "kept"), [("safe=True", "3"), ("safe=False", "0")])
def test_check_and_the_anonymiser_know_the_header(folder, declared, kept):
    (folder / "acme.py").write_text((folder / "acme.py").read_text().replace("safe=True", declared))
    program = "from acme import *; from ibwire.headers import *; import ibwire; "
    run(sys.executable, "-c", program + "ibwire.write('a', LRH() / BTH(0xC0) / Acme(hops=3, cookie=8))", cwd=folder)
    run(*IBWIRE, "rewrite", "--plugin", "acme.py", "--anonymize", "a", "b", cwd=folder)
    hops, cookie = run(
        *IBWIRE, "dissect", "--plugin", "acme.py", "b", "-eacme.hops", "-eacme.cookie", cwd=folder
    ).split()
    assert (hops, int(cookie, 0) % 4096, int(cookie, 0) > 8) == (kept, 8, True)
    assert run(*IBWIRE, "check", "--plugin", "acme.py", "b", cwd=folder).count("\n") == 3
