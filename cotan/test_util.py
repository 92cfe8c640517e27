"""Check derivatives against finite differences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.tree import tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._transforms.autodiff import jvp, vjp

__all__ = ["check_grads", "check_jvp", "check_vjp"]

_STEP = 1e-4
# By the bytes in one real number.
_VALUE_TOLERANCE = {1: 1e-1, 2: 1e-2, 4: 1e-6, 8: 1e-14}
_DERIVATIVE_TOLERANCE = {1: 1e-1, 2: 1e-1, 4: 2e-3, 8: 1e-5}


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if typeof(x).kind == "c" else np.float64)


def _is_inexact(x: Any) -> bool:
    return typeof(x).kind in "fc"


def _tolerance(given: Any, defaults: dict[int, float], values: PyTree) -> float:
    """The tolerance for the least precise of the values. `given` is a number, a dictionary by dtype, or None."""
    if given is not None and not isinstance(given, dict):
        return given
    chosen = {np.dtype(dtype): tolerance for dtype, tolerance in (given or {}).items()}
    found = [typeof(x).dtype for x in tree_leaves(values) if _is_inexact(x)]
    return max((chosen.get(dtype, defaults[dtypes.to_real(dtype).itemsize]) for dtype in found), default=0.0)


def _assert_close(actual: PyTree, desired: PyTree, atol: Any, rtol: Any, defaults: Any, message: str) -> None:
    leaves, treedef = tree_flatten(actual)
    for a, b in zip(leaves, treedef.flatten_up_to(desired)):
        if typeof(a).kind in "0x":
            continue
        if typeof(a).shape != typeof(b).shape:
            raise AssertionError(f"{message}: got shape {typeof(a).shape}, expected {typeof(b).shape}")
        # Larger arrays come from longer sums, which have more rounding error.
        scale = max(typeof(a).size, 1)
        limits: Any = {"atol": _tolerance(atol, defaults, a) * scale, "rtol": _tolerance(rtol, defaults, a) * scale}
        np.testing.assert_allclose(_wide(a), _wide(b), err_msg=message, **limits)


def _random_tangent(generator: np.random.RandomState, x: Any) -> np.ndarray:
    aval = typeof(x).to_tangent_aval()
    if aval.kind == "0":
        return np.zeros(aval.shape, dtypes.float0)
    values = generator.standard_normal(aval.shape)
    return np.asarray(values + 1j * generator.standard_normal(aval.shape) if aval.kind == "c" else values, aval.dtype)


def _central_difference(f: Callable[..., Any], args: PyTree, tangents: PyTree, step: float) -> PyTree:
    def moved(distance: float) -> Any:
        def move(x: Any, t: Any) -> Any:
            return np.asarray(_wide(x) + distance * _wide(t), typeof(x).dtype) if _is_inexact(x) else x

        return f(*tree_map(move, args, tangents))

    def slope(high: Any, low: Any) -> np.ndarray:
        if not _is_inexact(high):
            return np.zeros(typeof(high).shape, dtypes.float0)
        return np.asarray((_wide(high) - _wide(low)) / (2 * step), typeof(high).dtype)

    return tree_map(slope, moved(step), moved(-step))


def _pairing(cotangents: PyTree, tangents: PyTree) -> np.float64:
    pairs = zip(tree_leaves(cotangents), tree_leaves(tangents), strict=True)
    return np.float64(sum(np.sum(_wide(a) * _wide(b)).real for a, b in pairs if _is_inexact(a)))


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Sequence[Any],
    atol: Any = None,
    rtol: Any = None,
    eps: float = _STEP,
    err_msg: str = "",
) -> None:
    """Assert that `f_jvp(args, tangents)` gives `f`'s value, and its finite difference along random tangents."""
    tangents = tree_map(functools.partial(_random_tangent, np.random.RandomState(0)), args)
    value, derivative = f_jvp(args, tangents)
    for x, t in zip(tree_leaves(value), tree_leaves(derivative), strict=True):
        if typeof(t).dtype != typeof(x).to_tangent_aval().dtype:
            raise AssertionError(f"{err_msg}: a value of type {typeof(x)} has a tangent of type {typeof(t)}")
    _assert_close(value, f(*args), atol, rtol, _VALUE_TOLERANCE, f"{err_msg} primal")
    expected = _central_difference(f, args, tangents, eps)
    _assert_close(derivative, expected, atol, rtol, _DERIVATIVE_TOLERANCE, f"{err_msg} tangent")


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Sequence[Any],
    atol: Any = None,
    rtol: Any = None,
    eps: float = _STEP,
    err_msg: str = "",
) -> None:
    """Assert that `f_vjp(*args)` gives `f`'s value, and a pullback that is the transpose of its finite difference."""
    draw = functools.partial(_random_tangent, np.random.RandomState(0))
    value, pullback = f_vjp(*args)
    _assert_close(value, f(*args), atol, rtol, _VALUE_TOLERANCE, f"{err_msg} primal")
    tangents, cotangent = tree_map(draw, args), tree_map(draw, value)
    pulled = pullback(cotangent)
    for t, c in zip(tree_leaves(tangents), tree_leaves(pulled), strict=True):
        if (typeof(t).shape, typeof(t).dtype) != (typeof(c).shape, typeof(c).dtype):
            raise AssertionError(f"{err_msg}: a cotangent has type {typeof(c)}, but needs {typeof(t)}")
    np.testing.assert_allclose(
        _pairing(pulled, tangents),
        _pairing(cotangent, _central_difference(f, args, tangents, eps)),
        atol=_tolerance(atol, _DERIVATIVE_TOLERANCE, (args, value)),
        rtol=_tolerance(rtol, _DERIVATIVE_TOLERANCE, (args, value)),
        err_msg=f"{err_msg} cotangent projection",
    )


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Any = None,
    rtol: Any = None,
    eps: float | None = None,
) -> None:
    """Assert that the derivatives of `f`, up to `order` and in every mix of `modes`, match finite differences."""
    if unknown := set(modes) - {"fwd", "rev"}:
        raise ValueError(f"check_grads takes a sequence of the modes 'fwd' and 'rev', but got {sorted(unknown)}.")
    step = eps or _STEP

    def check(f: Callable[..., Any], args: tuple[Any, ...], order: int, inner: str) -> None:
        draw = functools.partial(_random_tangent, np.random.RandomState(0))
        if "fwd" in modes:
            check_jvp(f, functools.partial(jvp, f), args, atol, rtol, step, f"JVP{inner}")
            if order > 1:
                check(functools.partial(jvp, f), (args, tree_map(draw, args)), order - 1, f" of JVP{inner}")
        if "rev" in modes:
            check_vjp(f, functools.partial(vjp, f), args, atol, rtol, step, f"VJP{inner}")
            if order > 1:

                def pull_back_value(*args: Any) -> Any:
                    value, pullback = vjp(f, *args)
                    return pullback(value)

                check(pull_back_value, args, order - 1, f" of VJP{inner}")

    check(f, tuple(args), order, "")
