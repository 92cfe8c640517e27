"""Writing a file so that a reader sees all of it or none, however the writer ends."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

FileName = str | os.PathLike[str]
_LONGEST_STEM = 240  # bytes, which leaves room for the affixes in a name of 255


def _locked(path: str) -> BinaryIO:
    """The file at `path`, emptied, once no other writer has it."""
    while True:
        file = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):  # the writer before has moved it
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                file.truncate()
                return file
        file.close()


def _keep_permissions(old: str, new: BinaryIO) -> None:
    """What was private stays so. Its owner can always write to it, or a killed writer's file could not be reclaimed."""
    with contextlib.suppress(FileNotFoundError):
        wanted = stat.S_IMODE(os.stat(old).st_mode) | stat.S_IWUSR
        if wanted != stat.S_IMODE(os.fstat(new.fileno()).st_mode):
            os.fchmod(new.fileno(), wanted)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: FileName) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what that links to, once it is whole and on disk.

    It is written under one fixed name, so the next writer reclaims what a killed one leaves behind.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{os.fsencode(name)[:_LONGEST_STEM].decode(errors='ignore')}.partial")
    try:
        file = _locked(partial)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with file:
        try:
            _keep_permissions(target, file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            os.unlink(partial)
            raise
        os.replace(partial, target)
    _sync_folder(folder)


def write_file(path: FileName, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
