"""A copy of the C extension under AddressSanitizer, and what a process needs to load it."""

import subprocess
import sys
import sysconfig
from importlib.resources import files
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import atheris  # type: ignore[import-untyped]

_MODULE = "ibwire.bulk._compiled"
_LIBRARY = "_compiled.so"


def build(directory: Path) -> dict[str, str]:
    """Build the copy there, and return the environment in which it can be loaded."""
    source, plain = files("ibwire") / "bulk" / "_compiled.c", ["gcc", "-g", "-O1", "-fPIC"]
    checks = ["-fsanitize=address", "-fsanitize-coverage=trace-pc", "-I", sysconfig.get_path("include")]
    subprocess.run([*plain, *checks, "-c", str(source), "-o", directory / "loops.o"], check=True)
    # Linked without GCC's runtime: atheris brings one that has libFuzzer in it.
    parts = [directory / "loops.o", Path(__file__).with_name("coverage.c")]
    subprocess.run([*plain, "-shared", *parts, "-o", directory / _LIBRARY], check=True)
    return {
        "LD_PRELOAD": str(Path(atheris.path()) / "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0",  # CPython does not free everything at exit
        "PYTHONMALLOC": "malloc",  # its own allocator has no guards between blocks
    }


def load(directory: Path) -> None:
    """Put the copy in the place of the installed extension."""
    spec = spec_from_file_location(_MODULE, directory / _LIBRARY)
    assert spec
    assert spec.loader
    sys.modules[_MODULE] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_MODULE])
