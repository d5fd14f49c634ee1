"""A temporary file that cannot be written is reported with its place, and with what sets another."""

import os
import re
import resource
import subprocess

import pytest

from support import IBWIRE, PCAPS

CAPTURE = PCAPS / "rxe-loss.pcap.gz"


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        (["diff", CAPTURE], "TMPDIR"),
        (["export", "-o", "-", "--jobs", "2"], "--scratch or TMPDIR"),
        (["analyze", "--jobs", "2"], "--scratch or TMPDIR"),
    ],
)
def test_no_room(tmp_path, words, setting):
    done = subprocess.run(
        [*IBWIRE, *words, CAPTURE],
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert re.sub(r"/ibwire-\w+ ", " ", done.stderr) == (
        f"ibwire: a temporary file in {tmp_path} ({setting} sets another place): cannot write: File too large\n"
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
