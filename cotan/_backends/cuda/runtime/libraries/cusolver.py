"""Factorisations and solvers, by cuSOLVER, cuBLAS and cuSPARSE.

The matrix primitives keep their own expansions. Where one would call LAPACK, the function of that name here is given
LAPACK's arguments and gives its results.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda import plan
from cotan._backends.cuda.runtime.card import Card
from cotan._backends.cuda.runtime.libraries.binding import DATA_TYPES, Call, Library, created, handle_for
from cotan._core import dtypes
from cotan._core.source import with_user_line
from cotan.interpreters import mlir
from cotan.lax._opaque import foreign_call_p
from cotan.lax.linalg import _lapack
from cotan.lax.linalg._base import MatrixPrimitive
from cotan.lax.linalg._lapack import INT, Output, Updated
from cotan.lax.linalg._matrix import transposed

_REAL_TYPES = (dtypes.float32, dtypes.float64)
_TYPES = (*_REAL_TYPES, dtypes.complex64, dtypes.complex128)
# Each routine's parameters after the handle, and which of them its `_bufferSize` function takes.
_SOLVERS = {
    "potrf": ("iipipip", slice(4)),
    "getrf": ("iipippp", slice(4)),
    "geqrf": ("iipippip", slice(4)),
    "orgqr": ("iiipippip", slice(6)),
    "ormqr": ("iiiiipippipip", slice(10)),
    "syevd": ("iiipippip", slice(6)),
    "sytrd": ("iipippppip", slice(7)),
    "gesvd": ("cciipippipipipp", slice(2, 4)),
}
_WORK, _LENGTH = "work", "length"  # these stand for the workspace, and for its number of elements
_INFO = Output((), INT)


def _typed(routine: str, dtype: np.dtype) -> str:
    name = _lapack.full_name(routine, dtype)
    return name[0].upper() + name[1:]


def _for_each_type(pattern: str, routine: str, prototype: str) -> dict[str, str]:
    return {pattern.format(_typed(routine, dtype)): prototype for dtype in _TYPES}


def _solver_prototypes() -> dict[str, str]:
    found = {"cusolverDnCreate": "p", "cusolverDnSetStream": "pp", "cusolverDnCreateParams": "p"}
    found |= {"cusolverDnXgeev": "ppiiliplipipliplipzpzp", "cusolverDnXgeev_bufferSize": "ppiiliplipipliplipp"}
    for routine, (parameters, asked) in _SOLVERS.items():
        found |= _for_each_type("cusolverDn{}", routine, f"p{parameters}")
        found |= _for_each_type("cusolverDn{}_bufferSize", routine, f"p{parameters[asked]}p")
    return found


solver = Library("cusolver", _solver_prototypes(), out_of_memory=2)
blas = Library(
    "cublas",
    {"cublasCreate_v2": "p", "cublasSetStream_v2": "pp", "cublasSetPointerMode_v2": "pi"}
    | _for_each_type("cublas{}_v2", "trsm", "piiiiiippipi")
    | _for_each_type("cublas{}_v2", "trsv", "piiiipipi"),
    out_of_memory=3,
)
sparse = Library(
    "cusparse",
    {"cusparseCreate": "p", "cusparseSetStream": "pp"}
    | _for_each_type("cusparse{}", "gtsv2", "piippppip")
    | _for_each_type("cusparse{}_bufferSizeExt", "gtsv2", "piippppip"),
    out_of_memory=2,
)


class C(enum.IntEnum):
    CUBLAS_FILL_MODE_LOWER = 0
    CUBLAS_FILL_MODE_UPPER = 1
    CUBLAS_SIDE_LEFT = 0
    CUBLAS_SIDE_RIGHT = 1
    CUBLAS_DIAG_NON_UNIT = 0
    CUBLAS_DIAG_UNIT = 1
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLAS_OP_C = 2
    CUBLAS_POINTER_MODE_DEVICE = 1
    CUSOLVER_EIG_MODE_NOVECTOR = 0
    CUSOLVER_EIG_MODE_VECTOR = 1


_FILL = {"L": C.CUBLAS_FILL_MODE_LOWER, "U": C.CUBLAS_FILL_MODE_UPPER}
_SIDE = {"L": C.CUBLAS_SIDE_LEFT, "R": C.CUBLAS_SIDE_RIGHT}
_DIAGONAL = {"N": C.CUBLAS_DIAG_NON_UNIT, "U": C.CUBLAS_DIAG_UNIT}
_OPERATION = {"N": C.CUBLAS_OP_N, "T": C.CUBLAS_OP_T, "C": C.CUBLAS_OP_C}
_VECTORS = {"N": C.CUSOLVER_EIG_MODE_NOVECTOR, "V": C.CUSOLVER_EIG_MODE_VECTOR}


def _bind(kind: str, options: tuple[Any, ...], arrays: Sequence[Any]) -> list[Any]:
    written = tuple(position for position, x in enumerate(arrays) if isinstance(x, (Updated, Output)))
    return foreign_call_p.bind(*map(_lapack.operand, arrays), function=plan.Routine(kind, options), written=written)


def _call(routine: str, dtype: np.dtype, *args: Any) -> list[Any]:
    """The new values of the arrays that a routine writes, in the order of its parameters."""
    pattern = tuple(int(x) if isinstance(x, int) else x if isinstance(x, str) else "array" for x in args)
    return _bind("lapack", (routine, dtype.name, pattern), [x for x in args if not isinstance(x, (int, str))])


def _getrf(dtype: np.dtype, *args: Any) -> list[Any]:
    return _call("getrf", dtype, *args[:4], _WORK, args[4], _INFO)


def _with_workspace(routine: str, flags: Sequence[dict[str, C]], count: int) -> Callable[..., list[Any]]:
    """A routine that takes LAPACK's first `count` arguments, with enumerations for the letters that lead them."""

    def call(dtype: np.dtype, *args: Any) -> list[Any]:
        modes = [table[letter] for table, letter in zip(flags, args)]
        return _call(routine, dtype, *modes, *args[len(flags) : count], _WORK, _LENGTH, _INFO)

    return call


def _gesvd(dtype: np.dtype, job: str, m: int, n: int, a: Updated, lda: int, s: Output, *args: Any) -> list[Any]:
    u, _, vh = args[:3]
    if m < n:  # which cuSOLVER refuses, so the transpose is factored
        u, vh = Output(vh.shape[::-1], dtype), Output(u.shape[::-1], dtype)
        _, values, left, right, info = _gesvd(dtype, job, n, m, Updated(transposed(a.value)), n, s, u, n, vh)
        return [a.value, values, transposed(right), transposed(left), info]
    leading = (m, n) if job == "N" else (u.shape[1], vh.shape[1])
    operands = a, lda, s, u, leading[0], vh, leading[1], _WORK, _LENGTH, Output(s.shape, s.dtype), _INFO
    *results, _, info = _call("gesvd", dtype, ord(job), ord(job), m, n, *operands)
    return [*results, info]


def _geev(dtype: np.dtype, left: str, right: str, n: int, a: Updated, *args: Any) -> list[Any]:
    if left == "V":
        raise NotImplementedError(with_user_line("A GPU computes no left eigenvectors. Put the matrix on the CPU."))
    is_real = dtype in _REAL_TYPES
    outputs = Output((2, n) if is_real else (n,), dtype), Output((n, n) if right == "V" else (1,), dtype), _INFO
    a, w, vectors, info = _bind("geev", (dtype.name, n, int(_VECTORS[right])), [a, *outputs])
    values = [lax.index_in_dim(w, part, keepdims=False) for part in (0, 1)] if is_real else [w]
    return [a, *values, lax.full((1,), 0, dtype), vectors, info]


def _stevd(dtype: np.dtype, job: str, n: int, d: Updated, e: Updated, *args: Any) -> list[Any]:
    zero = np.zeros((), dtype)
    diagonal, beside = lax.pad(d.value, zero, [(0, 0, n)]), lax.pad(e.value, zero, [(1, n, n)])
    dense = lax.reshape(lax.add(diagonal, beside) if n > 1 else diagonal, (n, n))
    vectors, values, info = _STAND_INS["syevd"](dtype, job, "L", n, Updated(dense), n, Output((n,), dtype))
    return [values, e.value, vectors, info]


def _gtsv(dtype: np.dtype, n: int, columns: int, dl: Updated, d: Updated, du: Updated, b: Updated, ldb: int) -> Any:
    # cuSPARSE wants three rows or more, and zeros where the outer diagonals leave the matrix.
    more, zero = max(3 - n, 0), np.zeros((), dtype)
    below, above = (
        lax.pad(lax.slice(x.value, (0,), (n - 1,)), zero, [(first, 1 - first + more, 0)])
        for x, first in ((dl, 1), (du, 0))
    )
    middle = lax.pad(d.value, np.ones((), dtype), [(0, more, 0)])
    sides = Updated(lax.pad(b.value, zero, [(0, 0, 0), (0, more, 0)]))
    [x] = _call("gtsv2", dtype, n + more, columns, below, middle, above, sides, n + more, _WORK)
    return [lax.slice_in_dim(x, 0, n, axis=1), np.int32(0)]


def _trsv(dtype: np.dtype, fill: str, operation: str, diagonal: str, *args: Any) -> list[Any]:
    return _call("trsv", dtype, _FILL[fill], _OPERATION[operation], _DIAGONAL[diagonal], *args)


def _trsm(dtype: np.dtype, side: str, fill: str, operation: str, diagonal: str, *args: Any) -> list[Any]:
    return _call("trsm", dtype, _SIDE[side], _FILL[fill], _OPERATION[operation], _DIAGONAL[diagonal], *args)


_STAND_INS: dict[str, Callable[..., list[Any]]] = {
    "potrf": _with_workspace("potrf", [_FILL], 4),
    "getrf": _getrf,
    "geqrf": _with_workspace("geqrf", [], 5),
    "orgqr": _with_workspace("orgqr", [], 6),
    "ormqr": _with_workspace("ormqr", [_SIDE, _OPERATION], 10),
    "syevd": _with_workspace("syevd", [_VECTORS, _FILL], 6),
    "sytrd": _with_workspace("sytrd", [_FILL], 7),
    "gesdd": _gesvd,
    "gesvd": lambda dtype, job, *args: _gesvd(dtype, *args),
    "geev": _geev,
    "stevd": _stevd,
    "gtsv": _gtsv,
    "trsv": _trsv,
    "trsm": _trsm,
}


def _expand(primitive: MatrixPrimitive, *args: Any, **params: Any) -> Any:
    def stand_in(routine: str, dtype: np.dtype, *args: Any) -> list[Any]:
        if routine not in _STAND_INS:
            raise NotImplementedError(
                with_user_line(
                    f"{primitive.name} needs LAPACK's {routine}, which NVIDIA's libraries lack. Run it on the CPU, "
                    "outside jit: device_put(x, devices('cpu')[0])."
                )
            )
        return _STAND_INS[routine](dtype, *args)

    token = _lapack.stand_in.set(stand_in)
    try:
        return primitive.expand(*args, **params)
    finally:
        _lapack.stand_in.reset(token)


def expansions() -> dict[str, Callable[..., Any]]:
    found = [primitive for primitive in mlir.lowerings if isinstance(primitive, MatrixPrimitive)]
    return {primitive.name: functools.partial(_expand, primitive) for primitive in found}


def _blas_handle() -> int:
    handle = created(blas.cublasCreate_v2)
    blas.cublasSetPointerMode_v2(handle, C.CUBLAS_POINTER_MODE_DEVICE)
    return handle


def prepare(card: Card, routine: str, dtype: str, pattern: Sequence[int | str]) -> Call:
    name, length, nbytes = _typed(routine, np.dtype(dtype)), ctypes.c_int(), ctypes.c_size_t()
    sizes = [None if isinstance(x, str) else x for x in pattern]  # asking for a size reads no array
    if routine in _SOLVERS:
        handle = handle_for(card, solver, lambda: created(solver.cusolverDnCreate))
        function, set_stream = getattr(solver, f"cusolverDn{name}"), solver.cusolverDnSetStream
        getattr(solver, f"cusolverDn{name}_bufferSize")(handle, *sizes[_SOLVERS[routine][1]], ctypes.byref(length))
    elif routine == "gtsv2":
        handle = handle_for(card, sparse, lambda: created(sparse.cusparseCreate))
        function, set_stream = getattr(sparse, f"cusparse{name}"), sparse.cusparseSetStream
        getattr(sparse, f"cusparse{name}_bufferSizeExt")(handle, *sizes[:-1], ctypes.byref(nbytes))
    else:
        handle = handle_for(card, blas, _blas_handle)
        function, set_stream = getattr(blas, f"cublas{name}_v2"), blas.cublasSetStream_v2

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        arrays, given = iter(pointers), dict[int | str, int]({_WORK: workspace, _LENGTH: length.value})
        set_stream(handle, stream)
        function(handle, *[next(arrays) if x == "array" else given.get(x, x) for x in pattern])

    # These may allocate, or wait for the GPU.
    return Call(run, nbytes.value + length.value * np.dtype(dtype).itemsize, capturable=False)


def prepare_geev(card: Card, dtype: str, n: int, vectors: int) -> Call:
    handle = handle_for(card, solver, lambda: created(solver.cusolverDnCreate))
    defaults = handle_for(card, (solver, "params"), lambda: created(solver.cusolverDnCreateParams))
    kind, on_device, on_host = DATA_TYPES[dtype][1], ctypes.c_size_t(), ctypes.c_size_t()

    def problem(a: int | None = None, w: int | None = None, right: int | None = None) -> tuple[Any, ...]:
        arrays = kind, a, n, kind, w, kind, None, n, kind, right, n, kind
        return handle, defaults, C.CUSOLVER_EIG_MODE_NOVECTOR, vectors, n, *arrays

    solver.cusolverDnXgeev_bufferSize(*problem(), ctypes.byref(on_device), ctypes.byref(on_host))
    scratch = np.empty(on_host.value, np.uint8)

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        solver.cusolverDnSetStream(handle, stream)
        room = workspace, on_device.value, scratch.ctypes.data, on_host.value
        solver.cusolverDnXgeev(*problem(*pointers[:3]), *room, pointers[3])

    return Call(run, on_device.value, capturable=False)
