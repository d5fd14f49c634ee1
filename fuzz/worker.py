"""One target under atheris, in a process that libFuzzer ends.

worker.py TARGET DIRECTORY SEED MUTATIONS GUIDED [FLAG]...

With 0 for MUTATIONS, only a flag ends it. With 0 for GUIDED, coverage of ibwire is not measured.
"""

import gc
import os
import sys
from hashlib import sha1
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from random import Random

import atheris  # type: ignore[import-untyped]

import sanitizer
from targets import TARGETS


def modules_in(parts: tuple[str, ...]) -> list[str]:
    """Found without importing them, since atheris instruments a module as it is imported."""
    spec = find_spec("ibwire")
    assert spec
    assert spec.origin
    root = Path(spec.origin).parent
    paths = (path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py"))
    return [".".join(["ibwire", *path]).removesuffix(".__init__") for path in paths if path[0] in parts]


def fuzz(name: str, directory: Path, seed: int, mutations: int, is_guided: int, flags: list[str]) -> None:
    gc.set_threshold(100_000)  # as the command does
    target, corpus = TARGETS[name], directory / "corpus"
    # For the life of the process, because ibwire imports much of itself late.
    guides = [f"targets.{name}", *modules_in(target.guides if is_guided else ())]
    atheris.instrument_imports(include=guides, enable_loader_override=False).__enter__()
    if "ASAN_OPTIONS" in os.environ:
        sys.meta_path.insert(0, sanitizer.Copies(directory))
    module = import_module(f"targets.{name}")
    corpus.mkdir(exist_ok=True)
    for data in module.seeds(Random(seed)):
        (corpus / sha1(data).hexdigest()).write_bytes(data)
    flags += [f"-seed={seed}", f"-max_len={target.max_size}", f"-artifact_prefix={directory}/"]
    if mutations:
        # libFuzzer counts the empty input and the corpus among its runs, and what it repeats to reload or seek leaks.
        flags += ["-reload=0", "-detect_leaks=0"]
        flags.append(f"-runs={1 + sum(1 for path in corpus.iterdir() if path.stat().st_size) + mutations}")
    atheris.Setup([sys.argv[0], *flags, str(corpus)], module.promise)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]), sys.argv[6:])
