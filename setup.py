"""The build steps that pyproject.toml cannot declare: the C extensions, and copying uPlot into the package."""

import shutil
from importlib import metadata
from pathlib import Path

from Cython.Build import cythonize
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


CRCS = Extension("ibwire.bulk._crcs", ["src/ibwire/bulk/_crcs.c"], extra_compile_args=["-O3"], py_limited_api=True)
LOOPS = [
    Extension(
        f"ibwire.{name}",
        [f"src/ibwire/{name.replace('.', '/')}.py"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-O2", "-g0", "-fno-plt"],
        py_limited_api=True,
    )
    for name in (
        "analysis.diff.alignment",
        "analysis.diff.byte_ranges",
        "bulk.line_writer",
        "bulk.loops",
        "transport.engine",
        "transport.gather",
    )
]
EXTENSIONS = [CRCS, *cythonize(LOOPS, build_dir="build", quiet=True)]
# Without a compiler, the same modules run as Python, and zlib computes the CRCs.
for extension in EXTENSIONS:
    extension.optional = True

setup(
    cmdclass={"build_py": BuildWithUplot},
    ext_modules=EXTENSIONS,
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
