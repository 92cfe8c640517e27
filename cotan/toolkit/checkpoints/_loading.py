"""From the leaves of a file to a tree in memory."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import cotan
from cotan import Array, random
from cotan import numpy as jnp
from cotan._core.files import FileName
from cotan.toolkit._arrays import cast_dtype
from cotan.toolkit.checkpoints import _msgpack, _safetensors
from cotan.toolkit.checkpoints._files import CheckpointError, LeafPath, Stored, shown
from cotan.toolkit.checkpoints._leaves import bare_parameters, checked_float_dtype, is_key, is_none, leaf_functions
from cotan.toolkit.utils import flatten_tree

_MODE_PREFIXES = {"state": (), "state_params": ("params", "params"), "params": (), "flax_params": ()}


@contextlib.contextmanager
def _opened(path: FileName) -> Iterator[tuple[Any, bool]]:
    """The file, and whether it is safetensors. Errors gain its name."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{os.fspath(path)!r} is a folder. Name a file in it, or use a CheckpointManager.")
    with open(path, "rb") as file:
        is_safetensors = _safetensors.is_safetensors(file.read(9))
        file.seek(0)
        try:
            yield file, is_safetensors
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load {os.fspath(path)}: {error}") from None


def read_metadata(path: FileName) -> dict[str, str]:
    """The `metadata` that a file was saved with."""
    with _opened(path) as (file, is_safetensors):
        metadata = _safetensors.read_header(file)[1] if is_safetensors else {}
    return {key: text for key, text in metadata.items() if key != "cotan"}


def _under(leaves: dict[LeafPath, Any], prefix: LeafPath) -> dict[LeafPath, Any]:
    kept = {key[len(prefix) :]: leaf for key, leaf in leaves.items() if key[: len(prefix)] == prefix}
    if prefix and not kept:
        raise CheckpointError(
            f"it has no leaf under {shown(prefix)}, only under {sorted({key[:1] for key in leaves})[:8]}."
        )
    return kept


def _kind(dtype: Any) -> str:
    """Dtypes of one kind may stand for each other."""
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    return "int" if jnp.issubdtype(dtype, jnp.integer) else np.dtype(dtype).kind


def _check_fits(key: LeafPath, leaf: Any, wanted: Any) -> None:
    if is_key(wanted):
        wanted = cotan.eval_shape(random.key_data, wanted)
    found, expected = (f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__ for x in (leaf, wanted))
    if hasattr(leaf, "dtype") and hasattr(wanted, "dtype"):
        fits = leaf.shape == tuple(wanted.shape) and _kind(leaf.dtype) == _kind(wanted.dtype)
    else:  # a counter is often a Python number at first, and an array after one step
        is_number = [getattr(x, "shape", None) == () or isinstance(x, (int, float, complex)) for x in (leaf, wanted)]
        fits = all(is_number) or found == expected
    if not fits:
        raise CheckpointError(f"leaf {shown(key)} is {found} in the file, but {expected} in the target.")


def _matched(leaves: dict[LeafPath, Any], wanted: dict[LeafPath, Any], is_dotted: bool) -> dict[LeafPath, Any]:
    """The file's leaves under the target's paths. In safetensors only the dotted names have to agree."""
    name: Callable[[LeafPath], Any] = ".".join if is_dotted else tuple
    unused = {name(key): (key, leaf) for key, leaf in leaves.items()}
    matched = {}
    for key, like in wanted.items():
        if name(key) not in unused and like is not None:
            raise CheckpointError(f"it has no leaf {shown(key)}. It is truncated, or was saved from another tree.")
        matched[key] = unused.pop(name(key), (key, None))[1]
        _check_fits(key, matched[key], like)
    for key, leaf in unused.values():
        if leaf is not None:
            raise CheckpointError(
                f"it has a leaf {shown(key)} that the target lacks. Pass remove_dict_prefix to load a part."
            )
    return matched


def _placed_like(x: Any, wanted: Any) -> Any:
    """`x` where the target's leaf is: on its devices, or in NumPy."""
    if not isinstance(wanted, (Array, cotan.ShapeDtypeStruct)):
        return x
    if not is_key(x) and _kind(x.dtype) == "int" and (narrow := cotan.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
        if x.size and not np.iinfo(narrow).min <= x.min() <= x.max() <= np.iinfo(narrow).max:
            raise ValueError(f"its {x.dtype} values do not fit in {narrow}. Set jax_enable_x64, or use a NumPy target.")
    sharding = wanted.sharding if getattr(wanted, "committed", True) else None
    if sharding is None or is_key(x):
        return cotan.device_put(x, sharding)
    host = np.asarray(x)
    return cotan.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def _nested(leaves: dict[LeafPath, Any]) -> Any:
    if list(leaves) == [()]:
        return leaves[()]
    if any(key[:length] in leaves for key in leaves for length in range(len(key))):
        return {".".join(key): leaf for key, leaf in leaves.items()}  # a name is both a leaf and a branch
    root: dict[str, Any] = {}
    for key, leaf in leaves.items():
        functools.reduce(lambda branch, name: branch.setdefault(name, {}), key[:-1], root)[key[-1]] = leaf
    return root


def load(
    path: FileName,
    target: Any = None,
    shard_fns: Any = None,
    remove_dict_prefix: Sequence[str] | str | None = None,
    *,
    mode: str = "state",
    float_dtype: Any = None,
) -> Any:
    """Read a checkpoint of either format, a leaf at a time, as nested dicts of NumPy arrays or in the form of `target`.

    Paths and shapes must be the target's, and each array goes where the target's is, unless `shard_fns` places it. With
    `remove_dict_prefix` only the leaves under that path are read. Floats keep their dtype, or become `float_dtype`.
    Modes "params", "flax_params" and "state_params" (which reads under `params/params`) return `{"params": tree}`,
    and their target is that or just the tree.
    """
    if mode not in _MODE_PREFIXES:
        raise ValueError(f"mode must be one of {list(_MODE_PREFIXES)}, got {mode!r}.")
    prefix = remove_dict_prefix.split("/") if isinstance(remove_dict_prefix, str) else remove_dict_prefix or ()
    float_dtype = checked_float_dtype(float_dtype)
    with _opened(path) as (file, is_safetensors):
        size = os.fstat(file.fileno()).st_size
        if size == 0 and target is None:
            raise CheckpointError("the file is empty.")
        leaves = (_safetensors if is_safetensors else _msgpack).index(file, size) if size else {}
        leaves = _under(leaves, (*_MODE_PREFIXES[mode], *map(str, prefix)))
        if mode != "state" and not any(key[:1] == ("params",) for key in leaves):
            target, shard_fns = bare_parameters(target), bare_parameters(shard_fns)
        wanted = {} if target is None else flatten_tree(target, is_none, sep=None)
        if target is not None:
            leaves = _matched(leaves, wanted, is_safetensors)
        arrays = [key for key, leaf in leaves.items() if isinstance(leaf, Stored)]
        shards = leaf_functions("shard_fns", shard_fns, arrays)

        def restore(key: LeafPath) -> Any:
            x, like = leaves[key].read(file), wanted.get(key)
            x = x.astype(cast_dtype(x.dtype, float_dtype), copy=False)
            if is_key(like):
                x = random.wrap_key_data(x, dtype=wanted[key].dtype)
            try:
                return shards[key](x) if shards else _placed_like(x, like)
            except ValueError as error:
                raise CheckpointError(f"leaf {shown(key)} could not be placed: {error}") from error

        leaves |= {key: restore(key) for key in arrays}
    result = _nested(leaves) if target is None else cotan.tree.structure(target, is_none).unflatten(leaves.values())
    return result if mode == "state" else {"params": result}
