"""`ufunc`: an elementwise function that can also reduce, accumulate and update."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import cotan
from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import as_array, as_arrays, check_arraylike, reject_out

__all__ = ["frompyfunc", "ufunc"]


class ufunc:
    """A function of scalars that applies to whole arrays, with NumPy's ufunc methods.

    `call`, `reduce`, `accumulate`, `at` and `reduceat` may give faster ways to do what the methods would otherwise do
    with loops over `func`.
    """

    __module__ = "cotan.numpy"

    def __init__(
        self,
        func: Callable[..., Any],
        /,
        nin: int,
        nout: int,
        *,
        name: str | None = None,
        nargs: int | None = None,
        identity: Any = None,
        call: Callable[..., Any] | None = None,
        reduce: Callable[..., Any] | None = None,
        accumulate: Callable[..., Any] | None = None,
        at: Callable[..., Any] | None = None,
        reduceat: Callable[..., Any] | None = None,
    ) -> None:
        self.__name__ = name or getattr(func, "__name__", "ufunc")
        self.__doc__ = func.__doc__
        self.nin, self.nout, self.identity = operator.index(nin), operator.index(nout), identity
        self.nargs = operator.index(nargs or nin)
        self._func, self._call = func, call
        self._reduce, self._accumulate, self._at, self._reduceat = reduce, accumulate, at, reduceat

    def _key(self) -> tuple[Any, ...]:
        return self._func, self.__name__, self.identity, self.nin, self.nout, self.nargs

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ufunc) and self._key() == other._key()

    def __repr__(self) -> str:
        return f"<jnp.ufunc '{self.__name__}'>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__name__ if getattr(jnp, self.__name__, None) is self else super().__reduce_ex__(protocol)

    def __call__(self, *args: ArrayLike, out: None = None, where: None = None) -> Any:
        if out is not None or where is not None:
            reject_out(self.__name__, out)
            raise NotImplementedError(with_user_line(f"The 'where' argument of {self} is not supported; use `where`."))
        if self._call is not None:
            return self._call(*args)
        check_arraylike(self.__name__, *args)
        return jnp.vectorize(self._func)(*args)

    def _check_binary(self, method: str, out: None = None) -> None:
        if self.nin != 2 or self.nout != 1:
            raise ValueError(with_user_line(f"{method} is only supported for ufuncs of two inputs and one output."))
        reject_out(f"{self.__name__}.{method}", out)

    def _result_dtype(self, a: Array, dtype: DTypeLike) -> Any:
        if dtype is not None:
            return dtype
        element = cotan.ShapeDtypeStruct((), a.dtype)
        return cotan.eval_shape(self, element, element).dtype

    def reduce(
        self,
        a: ArrayLike,
        axis: int | None = 0,
        dtype: DTypeLike = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Array:
        """Combine the elements along an axis, from first to last."""
        self._check_binary("reduce", out)
        name = f"{self.__name__}.reduce"
        a = as_array(name, a)
        if initial is not None:
            initial = as_array(name, initial)
        if where is not None:
            where = as_array(name, where)
            if self.identity is None and initial is None:
                raise ValueError(with_user_line(f"{self.__name__} has no identity, so `where` needs an `initial`."))
            if where.dtype != bool:
                raise ValueError(with_user_line(f"where must have dtype bool, got {where.dtype}."))
        if self._reduce is not None:
            return self._reduce(a, axis=axis, dtype=dtype, keepdims=keepdims, initial=initial, where=where)
        if isinstance(axis, tuple):
            raise NotImplementedError(with_user_line(f"{name} takes one axis or None, not a tuple."))

        dtype, shape = self._result_dtype(a, dtype), a.shape
        axis = None if axis is None else canonicalize_axis(axis, a.ndim)

        def leading(x: Array) -> Array:
            x = jnp.broadcast_to(x, shape)
            return jnp.ravel(x) if axis is None else jnp.moveaxis(x, axis, 0)

        rows, masks = leading(a).astype(dtype), None if where is None else leading(where)
        initial = self.identity if initial is None else initial
        if initial is None:
            if not len(rows):
                raise ValueError(with_user_line(f"zero-size array to reduction {self.__name__} which has no identity"))
            initial, rows = rows[0], rows[1:]

        def step(total: Array, inputs: tuple[Array, Any]) -> tuple[Array, None]:
            row, mask = inputs
            combined = self(total, row).astype(total.dtype)
            return combined if mask is None else jnp.where(mask, combined, total), None

        start = jnp.broadcast_to(jnp.asarray(initial).astype(dtype), rows.shape[1:])
        result = lax.scan(step, start, (rows, masks))[0]
        return result.reshape([1 if axis in (None, i) else n for i, n in enumerate(shape)]) if keepdims else result

    def accumulate(self, a: ArrayLike, axis: int = 0, dtype: DTypeLike = None, out: None = None) -> Array:
        """The running results of `reduce` along an axis."""
        self._check_binary("accumulate", out)
        a = as_array(f"{self.__name__}.accumulate", a)
        if self._accumulate is not None:
            return self._accumulate(a, axis=axis, dtype=dtype)
        if axis is None or isinstance(axis, tuple):
            raise ValueError(with_user_line("accumulate does not allow multiple axes"))
        axis = canonicalize_axis(axis, a.ndim)
        rows = jnp.moveaxis(a, axis, 0).astype(self._result_dtype(a, dtype))

        def step(total: Array, row: Array) -> tuple[Array, Array]:
            total = self(total, row).astype(total.dtype)
            return total, total

        if rows.size:
            rows = jnp.concatenate([rows[:1], lax.scan(step, rows[0], rows[1:])[1]])
        return jnp.moveaxis(rows, 0, axis)

    def at(self, a: ArrayLike, indices: Any, b: ArrayLike = None, /, *, inplace: bool = True) -> Array:
        """A copy of `a` with the function applied at `indices`, once for each time that an index occurs."""
        if inplace:
            raise NotImplementedError(with_user_line("Arrays are immutable: pass inplace=False to get a new one."))
        a, *others = as_arrays(f"{self.__name__}.at", a, *([] if b is None else [b]))
        if self._at is not None:
            return self._at(a, indices, *others)
        a = a.astype(cotan.eval_shape(self, *[cotan.ShapeDtypeStruct((), x.dtype) for x in (a, *others)]).dtype)
        if not a.size:
            return a
        # Indexing an array of positions handles every form of index. Those out of range come back as -1.
        positions = jnp.arange(a.size).reshape(a.shape).at[indices].get(mode="fill", fill_value=-1)

        def step(flat: Array, inputs: list[Array]) -> tuple[Array, None]:
            position, *operands = inputs
            value = self(flat[position], *operands).astype(flat.dtype)
            return flat.at[position].set(jnp.where(position < 0, flat[position], value)), None

        inputs = [jnp.broadcast_to(x, positions.shape).ravel() for x in (positions, *others)]
        return lax.scan(step, a.ravel(), inputs)[0].reshape(a.shape)

    def reduceat(self, a: ArrayLike, indices: Any, axis: int = 0, dtype: DTypeLike = None, out: None = None) -> Array:
        """Reduce each run that starts at one of `indices` and ends before the next. An empty run gives its start."""
        self._check_binary("reduceat", out)
        a, starts = as_array(f"{self.__name__}.reduceat", a), jnp.asarray(indices)
        if self._reduceat is not None:
            return self._reduceat(a, indices, axis=axis, dtype=dtype)
        if a.ndim == 0 or starts.ndim != 1 or not np.issubdtype(starts.dtype, np.integer):
            shapes = f"{a.aval.str_short()} and {starts.aval.str_short()}"
            raise ValueError(
                with_user_line(f"reduceat needs an array with axes and 1-D integer indices; got {shapes}.")
            )
        if axis is None or isinstance(axis, (tuple, list)):
            raise ValueError(with_user_line("reduceat requires a single integer axis."))
        axis = canonicalize_axis(axis, a.ndim)
        rows = jnp.moveaxis(a, axis, 0).astype(a.dtype if dtype is None else dtype)
        starts = starts.astype(int)
        stops = jnp.minimum(jnp.append(starts, len(rows))[1:], len(rows))

        def run(bounds: tuple[Array, Array]) -> Array:
            first = jnp.take(rows, bounds[0], axis=0)
            begin = jnp.maximum(bounds[0], 0) + 1
            return lax.fori_loop(begin, bounds[1], lambda i, total: self(total, rows[i]).astype(total.dtype), first)

        return jnp.moveaxis(lax.map(run, (starts, stops)), 0, axis)

    def outer(self, A: ArrayLike, B: ArrayLike, /) -> Array:
        """Apply the function to every pair of an element of `A` and an element of `B`."""
        self._check_binary("outer")
        A, B = as_arrays(f"{self.__name__}.outer", A, B)
        return self(A.reshape(A.shape + (1,) * B.ndim), B.reshape((1,) * A.ndim + B.shape))


def frompyfunc(func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """Make a ufunc of a traceable function of scalars."""
    return ufunc(func, nin, nout, identity=identity)
