"""The examples in a page of the docs."""

import re


def write_files(text, folder):
    """A Python block whose first line is a comment with a file's name is that file."""
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL):
        (folder / name).write_text(source)
