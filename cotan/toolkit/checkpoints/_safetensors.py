"""The safetensors format: the length of a JSON header, the header, and the arrays' bytes.

The `safetensors` package writes only arrays that are all in memory together, so the format is written here. A tensor's
name is its path joined by dots. The header's metadata has one entry of ours, `cotan`, with JSON text: the `version`,
the `paths` of leaves whose keys contain dots, and the `values` of leaves that are not arrays.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from cotan.toolkit.checkpoints._files import CheckpointError, LeafPath, number_dtype, shown, stored, write_elements

VERSION = 1
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_CODES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
}
_DTYPES = {code: name for name, code in _CODES.items()}


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def write(
    file: BinaryIO,
    values: Mapping[LeafPath, Any],
    arrays: Mapping[LeafPath, Any],
    fetch: Callable[[LeafPath], tuple[np.ndarray, np.dtype]],
    metadata: Mapping[str, str],
) -> None:
    """Write Python `values`, and the `arrays` as `fetch` gives them, each with the dtype to store it in."""
    paths: dict[str, LeafPath] = {}
    for path in (*values, *arrays):
        if paths.setdefault(".".join(path), path) != path or path == ("__metadata__",):
            raise ValueError(
                f"Leaf {shown(path)} would share its name in the file. Rename it, or use format='msgpack'."
            )
    own = {
        "version": VERSION,
        "paths": {name: path for name, path in paths.items() if tuple(name.split(".")) != path},
        "values": {".".join(path): [x.real, x.imag] if isinstance(x, complex) else x for path, x in values.items()},
    }
    header: dict[str, Any] = {"__metadata__": {**metadata, "cotan": _json(own)}}
    # Dtypes and offsets are known only after each fetch, so the header gets ample room, and is padded with spaces.
    room = len(_json(header)) + sum(len(_json(".".join(path))) + 128 + 20 * np.ndim(x) for path, x in arrays.items())
    room += -(room + 8) % 64
    file.seek(8 + room)
    end = 0
    for path in arrays:
        array, dtype = fetch(path)
        if dtype.name not in _CODES:
            raise TypeError(f"Leaf {shown(path)} is {dtype}, which safetensors cannot hold. Use format='msgpack'.")
        start, end = end, end + array.size * dtype.itemsize
        header[".".join(path)] = {"dtype": _CODES[dtype.name], "shape": array.shape, "data_offsets": [start, end]}
        write_elements(file, array.reshape(-1), dtype)
        del array
    text = _json(header).encode()
    if not len(text) <= room <= _MOST_HEADER_BYTES:
        raise ValueError("The names, shapes and metadata do not fit in a safetensors header. Use format='msgpack'.")
    file.seek(0)
    file.write(room.to_bytes(8, "little") + text.ljust(room))


def read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors' descriptions, and the metadata."""
    length = int.from_bytes(file.read(8), "little")
    if length > _MOST_HEADER_BYTES or len(text := file.read(length)) < length:
        raise CheckpointError("it is truncated inside its header, before the first leaf.")
    try:
        header = json.loads(text)
        return header, dict(header.pop("__metadata__", None) or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"its header is damaged ({error}).") from None


def _own_entry(metadata: Mapping[str, str]) -> tuple[dict[str, LeafPath], dict[str, Any]]:
    try:
        own = json.loads(metadata.get("cotan", _json({"version": VERSION, "paths": {}, "values": {}})))
        if own["version"] == VERSION:
            paths = {name: tuple(map(str, path)) for name, path in own["paths"].items()}
            return paths, {name: complex(*x) if isinstance(x, list) else x for name, x in own["values"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"its metadata is damaged ({error!r}).") from None
    raise CheckpointError(f"it has version {own['version']}, and this Cotan reads version {VERSION}. Upgrade Cotan.")


def index(file: BinaryIO, size: int) -> dict[LeafPath, Any]:
    """Every leaf, with arrays as `Stored`."""
    header, metadata = read_header(file)
    paths, leaves = _own_entry(metadata)
    base, spans = file.tell(), []
    for name, entry in header.items():
        try:
            start, end = map(int, entry["data_offsets"])
            leaves[name] = stored(number_dtype(_DTYPES[entry["dtype"]]), entry["shape"], ((base + start, end - start),))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise CheckpointError(f"leaf {name!r} is damaged or of an unknown dtype: {error}") from None
        spans.append((start, end, name))
    path_of = {name: paths.get(name, tuple(name.split("."))) for name in leaves}
    reached = 0
    for start, end, name in sorted(spans):
        if start != reached:
            raise CheckpointError(f"leaf {shown(path_of[name])} does not start where the one before it ends.")
        if base + end > size:
            raise CheckpointError(
                f"it is truncated in leaf {shown(path_of[name])}: {size} of {base + end} bytes are there."
            )
        reached = end
    if base + reached != size:
        raise CheckpointError(f"it has {size - base - reached} stray bytes after its last leaf.")
    return {path_of[name]: leaf for name, leaf in leaves.items()}
