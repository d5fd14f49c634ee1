"""Switches `ibwire.bulk` between its compiled and Python loops as a user does, with IBWIRE_NO_C."""

import importlib
from contextlib import contextmanager

import pytest

from ibwire import bulk


@contextmanager
def use_loops(language):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("IBWIRE_NO_C", "1" if language == "python" else "")
            importlib.reload(bulk)
        assert bulk.IS_COMPILED is (language == "c")
        yield
    finally:
        importlib.reload(bulk)
