"""Between trees in memory and the leaves of a file."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import cotan
from cotan import Array, random
from cotan import numpy as jnp
from cotan.experimental import multihost_utils
from cotan.toolkit.checkpoints import _msgpack, _safetensors
from cotan.toolkit.checkpoints._files import CheckpointError, LeafPath, Stored, number_dtype, replacing, shown
from cotan.toolkit.utils import flatten_tree

FileName = str | os.PathLike[str]
_MODE_PREFIXES = {"state": (), "state_params": ("params", "params"), "params": (), "flax_params": ()}


def _is_none(x: Any) -> bool:
    return x is None


def _is_array(x: Any) -> bool:
    return isinstance(x, (Array, np.ndarray, np.generic))


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, cotan.dtypes.prng_key)


def _float_dtype(dtype: Any) -> np.dtype | None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"float_dtype must be a floating dtype or None, got {dtype!r}.")
    return None if dtype is None else np.dtype(dtype)


def _cast_dtype(dtype: np.dtype, float_dtype: np.dtype | None) -> np.dtype:
    return float_dtype if float_dtype is not None and jnp.issubdtype(dtype, jnp.floating) else dtype


def _functions(kind: str, functions: Any, paths: Sequence[LeafPath]) -> dict[LeafPath, Callable[[Any], Any]]:
    """The function for each array, from None, one function or a tree of them."""
    if functions is None:
        return {}
    named = flatten_tree(functions, sep=".")
    chosen: dict[LeafPath, Any] = {path: named.get(".".join(path), named.get("")) for path in paths}
    for path, function in chosen.items():
        if not callable(function):
            raise CheckpointError(f"{kind} has no function for leaf {shown(path)}. It needs one for every array.")
    return chosen


def _on_host(x: Any) -> Any:
    if _is_key(x):
        x = random.key_data(x)
    if isinstance(x, Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    return x if isinstance(x, np.generic) else np.asarray(x)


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
    if format not in ("safetensors", "msgpack"):
        raise ValueError(f"format must be 'safetensors' or 'msgpack', got {format!r}.")
    if metadata and (
        format == "msgpack" or "cotan" in metadata or {*map(type, (*metadata, *metadata.values()))} != {str}
    ):
        raise ValueError("metadata maps strings other than 'cotan' to strings, and needs format='safetensors'.")
    float_dtype = _float_dtype(float_dtype)
    leaves = flatten_tree(tree, _is_none, sep=None)
    arrays = {key: x for key, x in leaves.items() if _is_array(x)}
    values = {key: x for key, x in leaves.items() if key not in arrays}
    for key, x in values.items():
        if not isinstance(x, (type(None), int, float, complex, str)):
            raise TypeError(
                f"Leaf {shown(key)} is a {type(x).__name__}. Only arrays, numbers, strings and None are saved."
            )
    gathers = _functions("gather_fns", gather_fns, list(arrays))

    def fetch(key: LeafPath) -> tuple[Any, np.dtype]:
        array = _on_host(gathers[key](arrays[key]) if gathers else arrays[key])
        try:
            return array, _cast_dtype(number_dtype(array.dtype.name), float_dtype)
        except CheckpointError:
            raise TypeError(f"Leaf {shown(key)} has dtype {array.dtype}. Only arrays of numbers are saved.") from None

    with replacing(path) if cotan.process_index() == 0 else open(os.devnull, "wb") as file:
        if format == "safetensors":
            # With the widest elements first, every array is aligned, as readers that map the file need.
            order = sorted(
                arrays,
                key=lambda key: -(4 if _is_key(arrays[key]) else _cast_dtype(arrays[key].dtype, float_dtype).itemsize),
            )
            _safetensors.write(file, values, {key: arrays[key] for key in order}, fetch, metadata or {})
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
    gathers = _functions("gather_fns", gather_fns, [key for key, x in leaves.items() if _is_array(x)])

    def convert(key: LeafPath, x: Any) -> Any:
        x = _on_host(gathers[key](x) if gathers else x)
        return np.moveaxis(x, (-1, -2), (0, 1)) if key[-1:] == ("kernel",) and x.ndim > 1 else x

    names = {key: ".".join((*key[:-1], *((rename or {}).get(last, last) for last in key[-1:]))) for key in leaves}
    if len(set(names.values())) != len(names):
        raise ValueError(f"Two leaves would have one name in the file, with rename={rename}.")
    converters = {names[key]: functools.partial(convert, key) for key in leaves}
    save(path, {names[key]: x for key, x in leaves.items()}, converters, float_dtype, metadata={"format": "pt"})


@contextlib.contextmanager
def _opened(path: FileName) -> Iterator[tuple[Any, bool]]:
    """The file, and whether it is safetensors. Errors gain its name."""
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
    return (
        "float"
        if jnp.issubdtype(dtype, jnp.floating)
        else "int"
        if jnp.issubdtype(dtype, jnp.integer)
        else np.dtype(dtype).kind
    )


def _check_fits(key: LeafPath, leaf: Any, wanted: Any) -> None:
    if _is_key(wanted):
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
    if not _is_key(x) and _kind(x.dtype) == "int" and (narrow := cotan.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
        if x.size and not np.iinfo(narrow).min <= x.min() <= x.max() <= np.iinfo(narrow).max:
            raise ValueError(f"its {x.dtype} values do not fit in {narrow}. Set jax_enable_x64, or use a NumPy target.")
    sharding = wanted.sharding if getattr(wanted, "committed", True) else None
    if sharding is None or _is_key(x):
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
    Modes "params", "flax_params" and "state_params" (which reads under `params/params`) return `{"params": tree}`.
    """
    if mode not in _MODE_PREFIXES:
        raise ValueError(f"mode must be one of {list(_MODE_PREFIXES)}, got {mode!r}.")
    prefix = remove_dict_prefix.split("/") if isinstance(remove_dict_prefix, str) else remove_dict_prefix or ()
    float_dtype = _float_dtype(float_dtype)
    wanted = {} if target is None else flatten_tree(target, _is_none, sep=None)
    with _opened(path) as (file, is_safetensors):
        size = os.fstat(file.fileno()).st_size
        if size == 0 and target is None:
            raise CheckpointError("the file is empty.")
        leaves = (_safetensors if is_safetensors else _msgpack).index(file, size) if size else {}
        leaves = _under(leaves, (*_MODE_PREFIXES[mode], *map(str, prefix)))
        if target is not None:
            leaves = _matched(leaves, wanted, is_safetensors)
        arrays = [key for key, leaf in leaves.items() if isinstance(leaf, Stored)]
        shards = _functions("shard_fns", shard_fns, arrays)

        def restore(key: LeafPath) -> Any:
            x, like = leaves[key].read(file), wanted.get(key)
            x = x.astype(_cast_dtype(x.dtype, float_dtype), copy=False)
            if _is_key(like):
                x = random.wrap_key_data(x, dtype=wanted[key].dtype)
            try:
                return shards[key](x) if shards else _placed_like(x, like)
            except ValueError as error:
                raise CheckpointError(f"leaf {shown(key)} could not be placed: {error}") from error

        leaves |= {key: restore(key) for key in arrays}
    result = _nested(leaves) if target is None else cotan.tree.structure(target, _is_none).unflatten(leaves.values())
    return result if mode == "state" else {"params": result}
