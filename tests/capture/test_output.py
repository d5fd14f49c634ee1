"""An output file appears whole or not at all."""

import os
import resource
import stat

import pytest

from ibwire.capture.writer import atomic_output
from ibwire.errors import CaptureError


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_bytes(b"old")
    return path


def write(path, data=b"new", *, then=None, **options):
    with atomic_output(path, **options) as file:
        file.write(data)
        if then:
            raise then


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_file_changes_only_at_the_end(old):
    with atomic_output(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert contents(old.parent) == {"old": b"new"}


@pytest.mark.parametrize("name", ["old", "fresh"])
def test_an_interrupt_leaves_things_as_they_were(old, name):
    with pytest.raises(KeyboardInterrupt):
        write(old.parent / name, then=KeyboardInterrupt)
    assert contents(old.parent) == {"old": b"old"}


@pytest.mark.parametrize("size", [2000, 200_000], ids=["on-close", "on-write"])
def test_running_out_of_room_leaves_things_as_they_were(old, size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(CaptureError, match="old: cannot write: File too large"):
            write(old, bytes(size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(old.parent) == {"old": b"old"}


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(old):
    old.chmod(0o600)
    umask = os.umask(0o027)
    try:
        write(old)
        write(fresh := old.parent / "fresh")
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (old, fresh)] == [0o600, 0o640]


@pytest.mark.parametrize("name", ["old", "not-yet"])
def test_a_symlink_stays_and_its_target_is_replaced(old, name):
    (link := old.parent / "link").symlink_to(name)
    write(link)
    assert link.is_symlink()
    assert (old.parent / name).read_bytes() == b"new"


@pytest.mark.parametrize("make_alias", [os.link, os.symlink])
def test_an_input_is_refused_by_any_name(old, make_alias):
    make_alias(old, alias := old.parent / "alias")
    with pytest.raises(CaptureError, match=r"alias: .* also the input, .*old"):
        write(alias, inputs=[old.parent / "missing", str(old)])
    with old.open("rb") as file, pytest.raises(CaptureError, match="also the input"):
        write(alias, inputs=[file])
    assert contents(old.parent) == {"old": b"old", "alias": b"old"}


def test_a_fifo_is_written_directly(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reading:
        write(fifo)
        assert reading.read() == b"new"
    assert fifo.is_fifo()


def test_a_descriptor_redirected_to_a_file_is_written_where_it_stands(old):
    with old.open("ab", buffering=0) as redirected:
        (stdout := old.parent / "stdout").symlink_to(f"/dev/fd/{redirected.fileno()}")
        write(stdout)
        redirected.write(b"!")
    assert old.read_bytes() == b"oldnew!"


@pytest.mark.parametrize(("name", "cause"), [("no/such", "No such file"), ("", "Is a directory")])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name, cause):
    with pytest.raises(CaptureError, match=f"{tmp_path / name}: cannot write: {cause}"):
        write(tmp_path / name)
