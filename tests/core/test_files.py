"""Files that appear whole or not at all. The checkpoints' tests kill a writer, and run several at once."""

import os
import stat

import pytest

from cotan._core.files import write_file


@pytest.mark.parametrize("name", ["x" * 255, "a" + "é" * 127, "a b\n.partial"])
def test_any_name_that_the_system_allows(tmp_path, name):
    write_file(tmp_path / name, b"new")
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_bytes() == b"new"


def test_a_link_and_the_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_file(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/file'"):
        write_file(tmp_path / "missing" / "file", b"new")
