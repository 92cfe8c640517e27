"""Rules for matrix factorisations, which on the CPU call LAPACK."""

import functools
from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan._backends.xla import factorisations, syntax
from cotan._backends.xla.writer import RULES, Rule, Value, Writer
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan.lax._typed import cast
from cotan.lax.linalg import _matrix as M


def _matrix_rule(name: str) -> Callable[[Rule], Rule]:
    """Enter a rule that gives a list of results, and is spared empty operands and narrow floats."""

    def lowering(function: Rule, w: Writer, out: Any, *args: Value, **params: Any) -> Any:
        if not all(x.size for x in args):
            return None
        results = function(w, *[cast(x, dtypes.wider(x.dtype) or x.dtype) for x in args], **params)
        if not isinstance(out, list):
            return cast(results[0], out.dtype)
        return [cast(x, aval.dtype) for x, aval in zip(results, out)]

    def register(function: Rule) -> Rule:
        RULES[name] = functools.partial(lowering, function)
        return function

    return register


def _expander(w: Writer, name: str, *args: Any, out: list[ShapedArray]) -> list[Value]:
    """One of the factorisations that XLA itself writes out in simpler operations, for any device."""
    return w.op("custom_call", *args, out=out, call_target_name=syntax.string(name))


@_matrix_rule("cholesky")
def _cholesky(w: Writer, a: Value) -> list[Any]:
    factor = w.op("cholesky", a, out=a.aval, lower=True)
    definite = lax.reduce_and(M.real(M.diagonal(factor)) > 0, (a.ndim - 2,))
    return [M.tril(M.where(w.broadcast(definite, a.shape), factor, M.nan_of(a)))]


@_matrix_rule("triangular_solve")
def _triangular_solve(w: Writer, a: Value, b: Value, *, transpose_a: bool, conjugate_a: bool, **flags: Any) -> Any:
    how = syntax.choice("transpose", "TRANSPOSE" if transpose_a else "NO_TRANSPOSE")
    return [w.op("triangular_solve", M.conj(a) if conjugate_a else a, b, out=b.aval, transpose_a=how, **flags)]


@_matrix_rule("geqrf")
def _geqrf(w: Writer, a: Value) -> list[Any]:
    return _expander(w, "Qr", a, out=[a.aval, a.aval.update(shape=(*a.shape[:-2], min(a.shape[-2:])))])


@_matrix_rule("householder_product")
def _householder_product(w: Writer, a: Value, taus: Value) -> list[Any]:
    return _expander(w, "ProductOfElementaryHouseholderReflectors", a, taus, out=[a.aval])


@_matrix_rule("ormqr")
def _ormqr(w: Writer, a: Value, taus: Value, c: Value, *, left: bool, transpose: bool) -> list[Any]:
    q = lax.linalg.householder_product(M.resized(a, a.shape[-2], a.shape[-2]), taus)
    q = M.adjoint(q) if transpose else q
    return [M.matmul(q, c) if left else M.matmul(c, q)]


@_matrix_rule("eigh")
def _eigh(w: Writer, a: Any, *, lower: bool, **params: Any) -> list[Any]:
    strict = M.tril(a, -1) if lower else M.triu(a, 1)
    whole = M.where(M.on_diagonal(a.shape), M.cast(M.real(a), a.dtype), strict + M.adjoint(strict))
    return factorisations.for_each(factorisations.eigh, a.ndim - 2, whole)


@_matrix_rule("eigvalsh")
def _eigvalsh(w: Writer, a: Value, **params: Any) -> list[Any]:
    return _eigh(w, a, **params)[1:]


@_matrix_rule("eigh_tridiagonal")
def _eigh_tridiagonal(w: Writer, d: Value, e: Value, *, vectors: bool) -> list[Any]:
    offsets = M.offsets(d.shape[-1:] * 2)
    a = M.where(offsets == 0, M.as_row(d), M.where(offsets == -1, M.as_row(M.padded(e, -1, 0, 1)), 0))
    return _eigh(w, a, lower=True)[::-1][: 1 + vectors]


@_matrix_rule("lu")
def _lu(w: Writer, a: Value) -> list[Any]:
    return factorisations.for_each(factorisations.lu, a.ndim - 2, a)


@_matrix_rule("svd")
def _svd(w: Writer, a: Value, *, full_matrices: bool, compute_uv: bool, **params: Any) -> list[Any]:
    return factorisations.for_each(lambda x: factorisations.svd(x, full_matrices, compute_uv), a.ndim - 2, a)


@_matrix_rule("tridiagonal_solve")
def _tridiagonal_solve(w: Writer, *args: Value, perturb_singular: bool) -> list[Any]:
    solve = functools.partial(factorisations.tridiagonal_solve, perturb=perturb_singular)
    return factorisations.for_each(solve, args[0].ndim - 1, *args)
