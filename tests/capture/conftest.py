import os
import subprocess
from decimal import Decimal

import pytest

from ibwire.capture.reader import read_records
from ibwire.errors import CaptureError

from support import run


@pytest.fixture(scope="session")
def tshark():
    """The fields of each frame, as tshark reads them; times in nanoseconds, numbers as numbers."""

    def value(name, text):
        if name == "frame.time_epoch":
            return int(Decimal(text).scaleb(9)) if text else None
        return int(text) if text.isdigit() else text

    def fields(path, *names):
        output = run("tshark", "-n", "-r", path, "-T", "fields", *(f"-e{name}" for name in names))
        return [tuple(map(value, names, line.split("\t"))) for line in output.splitlines()]

    return fields


@pytest.fixture(scope="session")
def outcome():
    """The records that a source gives, and the error that follows them, if any."""

    def read(source):
        records = []
        try:
            for record in read_records(source):
                records.append(record)
        except CaptureError as error:
            return records, error
        return records, None

    return read


class Pipe:
    """A real pipe that fails the test, where a reader would hang, if it is read while empty."""

    def __init__(self, reading, writing):
        self.reading, self.writing, self.unread = reading, writing, False

    def send(self, data):
        self.writing.write(data)
        self.unread = True

    def before_wait(self):
        assert self.unread, "waiting for bytes that the next record does not need"
        self.unread = False


@pytest.fixture
def pipe():
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as reading, os.fdopen(write_end, "wb", buffering=0) as writing:
        yield Pipe(reading, writing)


@pytest.fixture(scope="session")
def filtered():
    """Bytes after a trip through a program."""
    return lambda data, *command: subprocess.run(command, input=data, capture_output=True, check=True).stdout
