"""A seeded pass of the targets in fuzz/, by the command that runs them for longer."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, needs_program

pytest.importorskip("atheris", reason="needs atheris, from the `fuzz` extra")
pytestmark = needs_program("gcc")

TARGETS = {path.stem for path in (ROOT / "fuzz/targets").glob("*.py")} - {"__init__", "samples"}
# Not a time, which a slow machine would spend on a target's first imports.
MUTATIONS = 50


def fuzzed(work, *words, **options):
    """The exit status, and the cells of each target's line."""
    command = [sys.executable, ROOT / "fuzz/run.py", "--seed=1", f"--mutations={MUTATIONS}", "--work", work, *words]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    rows = [line.replace(",", "").split() for line in done.stdout.splitlines()[1:]]
    assert rows, done.stderr
    return done.returncode, {name: cells for name, *cells in rows}


def test_every_target_keeps_its_promise(tmp_path):
    status, rows = fuzzed(tmp_path)
    assert set(rows) == TARGETS
    for name, (_, executions, _, _, result, *_) in rows.items():
        assert result == "ok", (tmp_path / name / "log").read_text(errors="replace")[-5000:]
        assert int(executions) > MUTATIONS, name
    assert status == 0


def test_coverage_of_ibwire_guides_a_run(tmp_path):
    guided, blind = (int(fuzzed(tmp_path, "hexdumps", *words)[1]["hexdumps"][2]) for words in ([], ["--blind"]))
    assert guided > blind + 50


def test_the_sanitizer_catches_a_read_of_one_byte_too_many(tmp_path):
    source = shutil.copytree(ROOT / "src/ibwire", tmp_path / "src/ibwire") / "bulk/_crcs.c"
    # It changes no result, so nothing but the sanitizer can notice.
    line = "        states[row] ="
    source.write_text(source.read_text().replace(line, f"    (void)((const volatile uint8_t *)bytes)[stop];\n{line}"))
    status, rows = fuzzed(tmp_path, "loops", "--blind", env=os.environ | {"PYTHONPATH": str(tmp_path / "src")})
    assert (status, rows["loops"][4]) == (1, "FAILED:")
    assert b"AddressSanitizer: heap-buffer-overflow" in (tmp_path / "loops/log").read_bytes()
