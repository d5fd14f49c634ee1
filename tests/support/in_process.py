"""Run the `ibwire` command inside the test process, since starting another would be most of a test's time."""

import sys
from subprocess import CompletedProcess
from unittest.mock import patch

from click.testing import CliRunner

from ibwire import cli


def ibwire_in_process(*words, input=None, env=None):
    """Run the command, and return a CompletedProcess as `ibwire_command` does."""
    argv = ["ibwire", *map(str, words)]
    with patch.object(sys, "argv", argv), CliRunner().isolation(input, env) as (out, err, _):
        status = cli._run()
        sys.stderr.flush()
        return CompletedProcess(argv, status, out.getvalue().decode(), err.getvalue().decode())


def output_of(*words):
    """Return the standard output of a command that must succeed."""
    done = ibwire_in_process(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout
