"""How `cotan.numpy` functions take their arguments: as arrays, of one dtype and of one rank.

Each function here that returns values returns `Array`s. `name` is the public function to blame in an error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, is_array_like, scalar, to_array
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.source import warn, with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape
from cotan.lax import _convert
from cotan.lax._shapes import broadcast_to, common_shape

_ABSORBING_KINDS: dict[type, str] = {int: "iufc", float: "fc", complex: "c"}


def _find_literal_type(number: type, dtype: DType) -> ShapedArray | None:
    """The type that a Python number takes beside an array of `dtype`, or None if that dtype does not absorb it."""
    return ShapedArray((), dtype, True) if dtypes.kind(dtype) in _ABSORBING_KINDS.get(number, "") else None


_literal_type: Callable[[type, DType], ShapedArray | None] = functools.lru_cache(maxsize=256)(_find_literal_type)


def _unwrap(name: str, position: int, x: Any) -> Any:
    if is_array_like(x):
        return x
    if (method := getattr(x, "__jax_array__", None)) is not None:
        return method()
    raise TypeError(
        with_user_line(
            f"{name} requires ndarray or scalar arguments, got {type(x)} at position {position}. "
            "Convert it with `asarray`."
        )
    )


def check_arraylike(name: str, *args: Any) -> None:
    """Refuse lists, strings and whatever else is neither an array nor a number."""
    for position, x in enumerate(args):
        _unwrap(name, position, x)


def as_array(name: str, x: ArrayLike) -> Array:
    """One argument as an array."""
    return x if isinstance(x, Array) else to_array(_unwrap(name, 0, x))


def as_arrays(name: str, *args: ArrayLike) -> list[Array]:
    """Several arguments as arrays, each of its own type."""
    return [x if isinstance(x, Array) else to_array(_unwrap(name, position, x)) for position, x in enumerate(args)]


def reject_out(name: str, out: Any) -> None:
    if out is not None:
        raise NotImplementedError(
            with_user_line(f"The 'out' argument to jnp.{name} is not supported: arrays are immutable. Use the result.")
        )


def user_dtype(name: str, dtype: DTypeLike) -> DType:
    """The dtype that a `dtype=` argument gives, with a warning if it names 64 bits and gets 32."""
    return _convert.requested_dtype(dtype, name)


def _literal(value: Any, aval: ShapedArray) -> ArrayImpl:
    if type(value) is not int or aval.kind not in "iu":
        return scalar(value, aval)
    try:
        return ArrayImpl(aval, np.array(value, aval.storage))
    except OverflowError:  # It wraps round, as it would if it had been traced first.
        return ArrayImpl(aval, to_array(value)._numpy().astype(aval.storage))


def convert(x: ArrayLike, dtype: DType, weak: bool = False) -> Array:
    """`x` with exactly this dtype and weakness. A Python number stays a literal, and no change binds nothing."""
    if type(x) in _ABSORBING_KINDS and _literal_type(type(x), dtype):
        return _literal(x, ShapedArray((), dtype, weak))
    return _convert.convert(x, dtype, weak)


def to_inexact_array(name: str, x: ArrayLike) -> Array:
    """One argument as a floating or complex array."""
    if isinstance(x, Array) and x.aval.kind in "fc":
        return x
    return _promote(name, (x,), dtypes.to_inexact)[0]


def _to_numeric(dtype: DType) -> DType:
    return dtypes.int32 if dtype == dtypes.bool_ else dtype


def _common_type(name: str, args: Sequence[Any]) -> tuple[DType, bool]:
    avals = [x.aval for x in args if isinstance(x, Array)]
    if avals and avals[0].kind != "0":
        # Arrays that already agree are never narrowed, so a formula may work in 64 bits whatever the options are.
        dtype = avals[0].dtype
        for x in args:
            if not (x.aval.dtype == dtype if isinstance(x, Array) else _literal_type(type(x), dtype)):
                break
        else:
            return dtype, all([aval.weak_type for aval in avals])
    types = [dtypes.dtype_and_weak(x) for x in args]
    kinds = {dtypes.kind(dtype) for dtype, _ in types}
    if "0" in kinds:
        raise TypeError(
            with_user_line(
                f"Called {name} with a float0 array, which is the derivative with respect to an integer or a boolean "
                "and holds no numbers. Differentiate with respect to floats, or replace it with zeros."
            )
        )
    if "x" in kinds and len({dtype for dtype, _ in types}) > 1:
        raise TypeError(with_user_line(f"{name} does not accept dtypes {', '.join(str(t) for t, _ in types)}."))
    return dtypes.join(*types)


def _promote(name: str, args: Sequence[Any], widen: Callable[[DType], DType] | None = None) -> list[Array]:
    if not args:
        return []
    args = [x if isinstance(x, Array) else _unwrap(name, position, x) for position, x in enumerate(args)]
    dtype, weak = _common_type(name, args)
    if widen is not None:
        if dtypes.kind(dtype) == "x":
            raise TypeError(with_user_line(f"{name} does not accept dtype {dtype}."))
        dtype = widen(dtype)
    return [convert(x, dtype, weak) for x in args]


def promote_dtypes(*args: ArrayLike, name: str = "This function") -> list[Array]:
    """The arguments in their common dtype. Shapes are left alone."""
    return _promote(name, args)


def promote_dtypes_numeric(*args: ArrayLike, name: str = "This function") -> list[Array]:
    """Like `promote_dtypes`, with booleans made integers."""
    return _promote(name, args, _to_numeric)


def promote_dtypes_inexact(*args: ArrayLike, name: str = "This function") -> list[Array]:
    """Like `promote_dtypes`, with booleans and integers made floats."""
    return _promote(name, args, dtypes.to_inexact)


def promote_dtypes_complex(*args: ArrayLike, name: str = "This function") -> list[Array]:
    """Like `promote_dtypes`, with everything made complex."""
    return _promote(name, args, dtypes.to_complex)


def check_rank_promotion(name: str, shapes: Sequence[Shape]) -> None:
    """Warn or fail if `jax_numpy_rank_promotion` asks for that and the non-scalar shapes differ in rank."""
    policy = settings.jax_numpy_rank_promotion
    if policy == "allow" or len({len(shape) for shape in shapes if shape}) < 2:
        return
    listed = " ".join(map(str, shapes))
    advice = "Add the missing axes yourself, or set jax_numpy_rank_promotion to 'allow'."
    if policy == "raise":
        raise ValueError(
            with_user_line(f"Operands could not be broadcast together for {name} on shapes {listed}. {advice}")
        )
    warn(f"Following NumPy automatic rank promotion for {name} on shapes {listed}. {advice}")


def _match_ranks(name: str, arrays: list[Array]) -> list[Array]:
    shapes = [x.aval.shape for x in arrays]
    rank = max(map(len, shapes), default=0)
    if set(map(len, shapes)) <= {0, rank}:
        return arrays
    check_rank_promotion(name, shapes)
    common_shape(*shapes)
    return [x if len(shape) in (0, rank) else lax.broadcast_to_rank(x, rank) for x, shape in zip(arrays, shapes)]


def promote_shapes(name: str, *args: ArrayLike) -> list[Array]:
    """The arguments with leading axes of size 1 added, as elementwise primitives want them. Scalars stay scalars."""
    return _match_ranks(name, as_arrays(name, *args))


def broadcast_together(name: str, *args: ArrayLike) -> list[Array]:
    """The arguments, all broadcast to one shape."""
    arrays = as_arrays(name, *args)
    shape = common_shape(*[x.aval.shape for x in arrays])
    return [broadcast_to(x, shape) for x in arrays]


def promote_args(name: str, *args: ArrayLike) -> list[Array]:
    """The arguments in one dtype and one rank, ready for an elementwise primitive."""
    return _match_ranks(name, _promote(name, args))


def promote_args_numeric(name: str, *args: ArrayLike) -> list[Array]:
    """Like `promote_args`, with booleans made integers."""
    return _match_ranks(name, _promote(name, args, _to_numeric))


def promote_args_inexact(name: str, *args: ArrayLike) -> list[Array]:
    """Like `promote_args`, with booleans and integers made floats."""
    return _match_ranks(name, _promote(name, args, dtypes.to_inexact))


def promote_pair(name: str, x: ArrayLike, y: ArrayLike) -> Sequence[Array]:
    """`promote_args` for operators, with short cuts. If the dtypes agree, weakness is left to the primitive."""
    if isinstance(x, Array):
        a = x.aval
        if isinstance(y, Array):
            b = y.aval
            if a.dtype is b.dtype and a.kind != "0":
                if a.ndim == b.ndim or not a.ndim or not b.ndim:
                    return x, y
                if a.shape[-b.ndim :] == b.shape and settings.jax_numpy_rank_promotion == "allow":
                    return x, lax.broadcast_to_rank(y, a.ndim)
                return _match_ranks(name, [x, y])
        elif (aval := _literal_type(type(y), a.dtype)) is not None:
            return x, _literal(y, aval)
    elif isinstance(y, Array) and (aval := _literal_type(type(x), y.aval.dtype)) is not None:
        return _literal(x, aval), y
    return promote_args(name, x, y)
