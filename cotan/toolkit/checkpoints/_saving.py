"""From a tree in memory to the leaves of a file."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

import cotan
from cotan import Array, random
from cotan._core.files import FileName, replacing
from cotan._core.source import with_user_line
from cotan.experimental import multihost_utils
from cotan.toolkit._arrays import cast_dtype, whole
from cotan.toolkit.checkpoints import _msgpack, _safetensors
from cotan.toolkit.checkpoints._files import CheckpointError, LeafPath, number_dtype, shown
from cotan.toolkit.checkpoints._leaves import checked_float_dtype, is_key, is_none, leaf_functions
from cotan.toolkit.utils import flatten_tree


def _is_array(x: Any) -> bool:
    return isinstance(x, (Array, np.ndarray, np.generic))


def _on_host(x: Any) -> Any:
    x = whole(random.key_data(x) if is_key(x) else x)
    return x if isinstance(x, np.generic) else np.asarray(x)


def _destination(path: FileName) -> contextlib.AbstractContextManager[BinaryIO]:
    """Every process of a job must fetch every leaf, but only the first one keeps them."""
    if cotan.process_index():
        return open(os.devnull, "wb")
    if os.path.isdir(path) or os.fspath(path)[-1:] in ("", os.sep):
        raise IsADirectoryError(
            f"{os.fspath(path)!r} is a folder. A checkpoint is one file: give it a name inside the folder."
        )
    os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
    return replacing(path)


def save(
    path: FileName,
    tree: Any,
    gather_fns: Any = None,
    float_dtype: Any = None,
    format: str = "safetensors",
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a tree of arrays and Python scalars, a leaf at a time. The file appears whole or not at all.

    Each array goes through its function in `gather_fns`, if given, and floats are stored as `float_dtype`. `format` is
    "safetensors", which can also hold `metadata`, or "msgpack". Every process of a job must call this.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(
            with_user_line(f"save takes the path and then the tree, but got a {type(path).__name__} first.")
        )
    if format not in ("safetensors", "msgpack"):
        raise ValueError(with_user_line(f"format must be 'safetensors' or 'msgpack', got {format!r}."))
    metadata = metadata or {}
    is_text = all(isinstance(x, str) for entry in metadata.items() for x in entry)
    if metadata and (format == "msgpack" or "cotan" in metadata or not is_text):
        raise ValueError(
            with_user_line("metadata maps strings other than 'cotan' to strings, and needs format='safetensors'.")
        )
    float_dtype = checked_float_dtype(float_dtype)
    leaves = flatten_tree(tree, is_none, sep=None)
    arrays = {key: x for key, x in leaves.items() if _is_array(x)}
    values = {key: x for key, x in leaves.items() if key not in arrays}
    for key, x in values.items():
        if not isinstance(x, (type(None), int, float, complex, str)):
            raise TypeError(
                with_user_line(
                    f"Leaf {shown(key)} is a {type(x).__name__}. Only arrays, numbers, strings and None are saved."
                )
            )
    gathers = leaf_functions("gather_fns", gather_fns, list(arrays))

    def fetch(key: LeafPath) -> tuple[Any, np.dtype]:
        array = _on_host(gathers[key](arrays[key]) if gathers else arrays[key])
        try:
            return array, cast_dtype(number_dtype(array.dtype.name), float_dtype)
        except CheckpointError:
            raise TypeError(
                with_user_line(f"Leaf {shown(key)} has dtype {array.dtype}. Only arrays of numbers are saved.")
            ) from None

    def width(key: LeafPath) -> int:
        return 4 if is_key(arrays[key]) else cast_dtype(arrays[key].dtype, float_dtype).itemsize

    with _destination(path) as file:
        if format == "safetensors":
            # With the widest elements first, every array is aligned, as readers that map the file need.
            order = sorted(arrays, key=width, reverse=True)
            _safetensors.write(file, values, {key: arrays[key] for key in order}, fetch, metadata)
        else:
            for key, x in leaves.items():
                _msgpack.write_leaf(file, key, *(fetch(key) if key in arrays else (x,)))
    if cotan.process_count() > 1:
        multihost_utils.sync_global_devices("checkpoint saved")


def export_torch(
    path: FileName,
    params: Any,
    gather_fns: Any = None,
    float_dtype: Any = None,
    *,
    rename: Mapping[str, str] | None = None,
) -> None:
    """Write safetensors for PyTorch: dotted names, and each `kernel` as `(out, in, ...)`.

    `rename` replaces last keys; `{"kernel": "weight"}` gives the names that PyTorch's own layers have.
    """
    leaves = flatten_tree(params, sep=None)
    gathers = leaf_functions("gather_fns", gather_fns, [key for key, x in leaves.items() if _is_array(x)])

    def convert(key: LeafPath, x: Any) -> Any:
        x = _on_host(gathers[key](x) if gathers else x)
        return np.moveaxis(x, (-1, -2), (0, 1)) if key[-1:] == ("kernel",) and x.ndim > 1 else x

    names = {key: ".".join((*key[:-1], *((rename or {}).get(last, last) for last in key[-1:]))) for key in leaves}
    if len(set(names.values())) != len(names):
        raise ValueError(with_user_line(f"Two leaves would have one name in the file, with rename={rename}."))
    converters = {names[key]: functools.partial(convert, key) for key in leaves}
    save(path, {names[key]: x for key, x in leaves.items()}, converters, float_dtype, metadata={"format": "pt"})
