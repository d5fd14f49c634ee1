"""Names for addresses, from a file in the format of /etc/hosts, or from a table with an address and a name in a row."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from ibwire.capture.errors import describe_error
from ibwire.errors import UnknownNameError
from ibwire.transport.gather import Key
from ibwire.transport.records import compute_host_key

HostNames = str | os.PathLike[str] | Mapping[str, str]

_MAX_FILE_SIZE = 16 << 20
_LID = re.compile(r"\blid\s*[=: ]\s*(?=[0-9])", re.IGNORECASE)
_SEPARATORS = re.compile(r"""[,;"']""")


def load_host_names(source: HostNames | None) -> dict[int, str]:
    """Return the names by host key. If an address has several, the first counts."""
    if isinstance(source, Mapping | None):
        return {parse_host_key(str(address)): name for address, name in (source or {}).items()}
    try:
        with Path(source).open("rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UnknownNameError(f"{source}: cannot read: {describe_error(error)}") from error
    if len(data) > _MAX_FILE_SIZE:
        raise UnknownNameError(f"{source}: a file of host names has at most {_MAX_FILE_SIZE >> 20} MiB")
    names: dict[int, str] = {}
    for number, line in enumerate(io.StringIO(data.decode(json.detect_encoding(data), "replace"), None), 1):
        words = list(_split_line(_LID.sub("lid=", line.partition("#")[0])))
        keys = list(map(_parse_key, words))
        # A rank's number is a name only for want of another, and an MPI hostfile's `slots=8` is none.
        others = (word for word, key in zip(words, keys, strict=True) if key is None and "=" not in word)
        name = min(others, key=str.isdigit, default=None)
        if name and any(keys):
            names |= {key: name for key in keys if key and key not in names}
        # A title or a heading may come first.
        elif words and (names or any(keys)):
            lacking = "name" if any(keys) else "IP address, GID or LID (such as lid=7)"
            raise UnknownNameError(f"{source}, line {number}: {line.strip()[:80]!r} has no {lacking}")
    if not names:
        raise UnknownNameError(f"{source} names no host: write a line such as '10.0.0.1 node1' for each")
    return names


def _split_line(line: str) -> Iterator[str]:
    """Yield the words of a line. A cell of a table is one word, unless it has an address."""
    for cell in _SEPARATORS.split(line):
        words = cell.split()
        yield from words if any(map(_parse_key, words)) or not words else [" ".join(words)]


def _parse_key(text: str) -> int | None:
    with suppress(ValueError):
        if not text.startswith("lid="):
            return compute_host_key(ip_address(text.partition("/")[0]).packed)
        if 0 < (lid := int(text[4:], 16 if text[4:6].lower() == "0x" else 10)) < 1 << 16:
            return lid | Key.LID
    return None


def parse_host_key(text: str) -> int:
    """Return the key of an IP address, a GID or a LID such as "lid=7"."""
    if (key := _parse_key(_LID.sub("lid=", text.strip()))) is None:
        raise UnknownNameError(f"{text!r} is no IP address, GID or LID (such as lid=7)")
    return key
