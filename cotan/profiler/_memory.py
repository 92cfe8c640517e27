"""The live arrays as a pprof profile: a gzipped protocol buffer, whose field numbers are those of `profile.proto`."""

import gzip
import os
import tracemalloc
from collections import Counter
from typing import Any

from cotan._core.files import write_file
from cotan._core.placement import live_arrays
from cotan._core.source import is_user_file
from cotan.profiler._protobuf import message

_Frame = tuple[str, str, int]  # a label, a file and a line


def _stack(array: Any) -> tuple[_Frame, ...]:
    """From the array's type out to the program's first line. Only `tracemalloc` knows where an array was made."""
    frames = [frame for frame in tracemalloc.get_object_traceback(array) or () if is_user_file(frame.filename)]
    lines = [(f"{os.path.basename(x.filename)}:{x.lineno}", x.filename, x.lineno) for x in reversed(frames)]
    return (array.aval.str_short(), "", 0), *lines


def device_memory_profile(backend: str | None = None) -> bytes:
    """The number and bytes of the live arrays, in pprof's format.

    They are grouped by type and, if `tracemalloc` was running when they were made, by the lines that made them.
    """
    counts: Counter[tuple[tuple[_Frame, ...], str]] = Counter()
    sizes: Counter[tuple[tuple[_Frame, ...], str]] = Counter()
    seen = set()
    for array in live_arrays(backend):
        memory = array if array._value is None else array._value
        if id(memory) not in seen:  # arrays can share their elements
            seen.add(id(memory))
            key = _stack(array), ",".join(sorted(f"{device.platform}:{device.id}" for device in array.devices()))
            counts[key] += 1
            sizes[key] += array.aval.nbytes
    strings: dict[str, int] = {"": 0}
    frames: dict[_Frame, int] = {}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    kinds = ("allocations", "count"), ("space", "bytes")
    fields = [(1, message((1, text(kind)), (2, text(unit)))) for kind, unit in kinds]
    for key, count in counts.items():
        places = [(1, frames.setdefault(frame, len(frames) + 1)) for frame in key[0]]
        labels = [(3, message((1, text(name)), (2, text(x)))) for name, x in (("kind", "buffer"), ("device", key[1]))]
        fields.append((2, message(*places, (2, count), (2, sizes[key]), *labels)))
    for (label, file, line), number in frames.items():  # a location, and a function with the same number
        fields.append((4, message((1, number), (4, message((1, number), (2, line))))))
        fields.append((5, message((1, number), (2, text(label)), (4, text(file)))))
    return gzip.compress(message(*fields, *((6, value) for value in strings)))


def save_device_memory_profile(filename: str | os.PathLike[str], backend: str | None = None) -> None:
    """Write `device_memory_profile` to a file."""
    write_file(filename, device_memory_profile(backend))
