"""Extract the example files from a page of the docs."""

import re


def write_files(text, folder):
    """Write each Python block whose first line is a comment such as `# name.py` to that file in `folder`."""
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL):
        (folder / name).write_text(source)
