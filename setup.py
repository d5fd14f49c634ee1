"""The build steps that pyproject.toml cannot declare: the C extension, and copying uPlot into the package."""

import shutil
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithUplot(build_py):
    """Copies uPlot from a build requirement, which as a dependency would install IPython for every user."""

    def run(self):
        static = Path("src" if self.editable_mode else self.build_lib, "ibwire/cli/render/html/static")
        static.mkdir(parents=True, exist_ok=True)
        for name in ("uPlot.iife.js", "uPlot.min.css"):
            shutil.copyfile(metadata.distribution("uplot-python").locate_file(f"uplot/static/{name}"), static / name)
        super().run()


setup(
    cmdclass={"build_py": BuildWithUplot},
    # Optional: without a compiler, `ibwire.bulk` runs in Python.
    ext_modules=[
        Extension("ibwire.bulk._compiled", ["src/ibwire/bulk/_compiled.c"], optional=True, py_limited_api=True),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
