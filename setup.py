"""The C extension, which is optional: without a compiler, `ibwire.bulk` runs in Python. See pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("ibwire.bulk._compiled", ["src/ibwire/bulk/_compiled.c"], optional=True, py_limited_api=True),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
