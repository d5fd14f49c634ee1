"""Sets up the command's process before its imports: Ctrl-C ends it quietly, and cycles are seldom collected.

A program that imports ibwire is left alone.
"""

import gc
import os
import signal
import sys

INTERRUPTED = 130


def exit_quietly(*_: object) -> None:
    os._exit(INTERRUPTED)


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as Python has it until the module is found
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "ibwire"
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("ibwire", "ibwire.exe")  # noqa: PTH119  # slow import


if _is_the_command():
    # Imports and decoding make many objects and few cycles.
    gc.set_threshold(100_000)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, exit_quietly)
