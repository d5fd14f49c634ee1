"""Loads plugins: the files and packages in which users declare headers."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ibwire.errors import PluginError

GROUP = "ibwire.plugins"

_loaded: dict[Path, str] = {}


def list_loaded() -> list[str]:
    return list(_loaded.values())


def load(name: str) -> None:
    """Load a plugin, given its file's path or its module's name."""
    import runpy
    import traceback

    try:
        if all(map(str.isidentifier, name.split("."))) and not name.endswith(".py") and not Path(name).is_file():
            _loaded[Path(name)] = importlib.import_module(name).__name__
        elif (path := Path(name).resolve(strict=True)) not in _loaded:
            _loaded[path] = name
            runpy.run_path(str(path), run_name=f"ibwire_plugin_{path.stem}")
    except Exception as error:  # it is the user's code, which may raise anything
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename.endswith(Path(name).name)
        ]
        where = f"{name}, line {lines[-1]}" if lines else name
        raise PluginError(f"plugin {where}: {type(error).__name__}: {error}") from error


def load_installed() -> None:
    """Import each plugin that an installed package lists in its entry points. A broken one gives only a warning."""
    # Importing importlib.metadata would add a quarter to ibwire's start, so first see whether it has work.
    if not any(f"[{GROUP}]".encode() in text for text in _read_entry_point_files()):
        return
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=GROUP):
        try:
            entry_point.load()
        except Exception as error:  # it is the user's code
            warnings.warn(f"ibwire plugin {entry_point.name}: {type(error).__name__}: {error}", stacklevel=2)


def _read_entry_point_files() -> Iterator[bytes]:
    for folder in sys.path:
        with suppress(OSError), os.scandir(folder or ".") as entries:
            for entry in entries:
                if entry.name.endswith((".dist-info", ".egg-info")):
                    with suppress(OSError):
                        yield Path(entry.path, "entry_points.txt").read_bytes()
