"""Copies of the compiled modules under the address and undefined-behaviour sanitizers, and how to load them."""

import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from importlib.resources import files
from importlib.util import spec_from_file_location
from pathlib import Path

import atheris  # type: ignore[import-untyped]

_GCC = ["gcc", "-g", "-O1", "-fPIC", "-fwrapv", "-DPy_LIMITED_API=0x030B0000", "-I", sysconfig.get_path("include")]
# Undefined behaviour traps, which needs no runtime.
_CHECKS = ["-fsanitize=address,undefined", "-fsanitize-undefined-trap-on-error", "-fsanitize-coverage=trace-pc"]


def list_compiled() -> list[str]:
    """Return the name of each module that is compiled: C, or Python that starts with Cython's directives."""
    root = Path(str(files("ibwire")))
    paths = [*root.rglob("*.c"), *(each for each in root.rglob("*.py") if each.read_text().startswith("# cython:"))]
    return [".".join(each.relative_to(root).with_suffix("").parts) for each in paths]


def build(directory: Path, modules: Iterable[str]) -> dict[str, str]:
    """Build the copies there, and return the environment in which they can be loaded."""
    for module in modules:
        stem, built = Path(str(files("ibwire")), *module.split(".")), directory / f"ibwire.{module}"
        if not (source := stem.with_suffix(".c")).exists():
            source = Path(f"{built}.c")
            subprocess.run([sys.executable, "-m", "cython", f"{stem}.py", "-o", source], check=True)
        subprocess.run([*_GCC, *_CHECKS, "-I", stem.parent, "-c", source, "-o", f"{built}.o"], check=True)
        # Linked without GCC's runtime: atheris brings one that has libFuzzer in it.
        coverage = Path(__file__).with_name("coverage.c")
        subprocess.run([*_GCC, "-shared", f"{built}.o", coverage, "-o", f"{built}.so"], check=True)
    return {
        "LD_PRELOAD": str(Path(atheris.path()) / "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0:handle_sigill=1",  # CPython does not free everything at exit
        "PYTHONMALLOC": "malloc",  # its own allocator has no guards between blocks
    }


class Copies:
    """An import hook that puts the copies in a directory in the place of the installed modules."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        path = self._directory / f"{name}.so"
        return spec_from_file_location(name, path) if path.exists() else None
