"""Compiled code on disk. An entry is a checksum, a line of JSON and object files; any fault in it makes a miss."""

import contextlib
import functools
import hashlib
import io
import json
import os
import sys
import threading
from typing import Any

import platformdirs

from cotan._core.config import settings
from cotan._core.source import PACKAGE_FOLDER

_SUFFIX = ".cotan1"
_DIGEST = 32  # bytes


@functools.cache
def _compiler_stamp() -> str:
    """Differs between versions of the compiler, even between edits of one."""
    files = []
    for package in "_compiler", "_backends":
        for folder, _, names in os.walk(PACKAGE_FOLDER + package):
            statuses = [(name, os.stat(os.path.join(folder, name))) for name in names if name.endswith(".py")]
            files += [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
    return f"{sys.version} {sorted(files)}"


def key_for(description: str) -> str:
    return hashlib.sha256((_compiler_stamp() + description).encode()).hexdigest()


def folder() -> str | None:
    if not settings.jax_enable_compilation_cache or settings.jax_compilation_cache_max_size == 0:
        return None
    return os.fspath(settings.jax_compilation_cache_dir or platformdirs.user_cache_dir("cotan"))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> tuple[dict[str, Any], list[bytes]] | None:
    """The details and the code that were stored under a key."""
    if (place := folder()) is None:
        return None
    path = os.path.join(place, key + _SUFFIX)
    try:
        with open(path, "rb") as file:
            checksum, content = file.read(_DIGEST), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries go first
    stream = io.BytesIO(content)
    details, sizes = json.loads(stream.readline())
    return details, [stream.read(size) for size in sizes]


def write(key: str, details: dict[str, Any], objects: list[bytes]) -> None:
    """Store an entry, if the folder allows. Other processes see all of it or none."""
    if (place := folder()) is None:
        return
    content = b"".join([json.dumps([details, list(map(len, objects))]).encode(), b"\n", *objects])
    partial = os.path.join(place, f"{key}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
    limit = settings.jax_compilation_cache_max_size
    try:
        os.makedirs(place, mode=0o700, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(partial, os.path.join(place, key + _SUFFIX))
        # Adding up a large folder is slow, so it is done at random, about once for each 50th of the limit written.
        if limit > 0 and int(key[:8], 16) / 16**8 < 50 * len(content) / limit:
            _trim(place, limit)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(partial)  # a full disk is not left fuller


def _trim(place: str, limit: int) -> None:
    entries = []
    for entry in os.scandir(place):
        with contextlib.suppress(OSError):
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - 0.9 * limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.remove(path)
        excess -= size
