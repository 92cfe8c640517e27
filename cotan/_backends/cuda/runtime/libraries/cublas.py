"""Matrix products, by cuBLASLt. It is column-major, so it computes the transpose: right.T @ left.T."""

import ctypes
import enum
import math
from typing import Any

import numpy as np

from cotan._backends.cuda import plan
from cotan._backends.cuda.runtime.card import Card, Owned
from cotan._backends.cuda.runtime.libraries.binding import DATA_TYPES, Call, Library, created, handle_for
from cotan._core.errors import JaxRuntimeError

library = Library(
    "cublasLt",
    {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescSetAttribute": "pipz",
        "cublasLtMatmulDescDestroy": "p",
        "cublasLtMatrixLayoutCreate": "pizzl",
        "cublasLtMatrixLayoutSetAttribute": "pipz",
        "cublasLtMatrixLayoutDestroy": "p",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipz",
        "cublasLtMatmulPreferenceDestroy": "p",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppzp",
    },
    out_of_memory=3,
)


class C(enum.IntEnum):
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_64F = 70
    CUBLAS_COMPUTE_32I = 72
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


class Choice(ctypes.Structure):
    """`cublasLtMatmulHeuristicResult_t`."""

    _fields_ = [
        ("algo", ctypes.c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    ]


# The type of the sums, and that of alpha and beta.
_COMPUTE = {
    "int32": (C.CUBLAS_COMPUTE_32I, "int32"),
    "tf32": (C.CUBLAS_COMPUTE_32F_FAST_TF32, "float32"),
    "float32": (C.CUBLAS_COMPUTE_32F, "float32"),
    "float64": (C.CUBLAS_COMPUTE_64F, "float64"),
}
_MOST_BATCHES = 65535  # many of its kernels number them along an axis of the grid that is no longer


def _itemsize(x: plan.Matrices) -> int:
    return np.dtype(x.dtype).itemsize


def _set(setter: Any, target: Owned, attribute: C, value: Any) -> None:
    setter(target.handle, attribute, ctypes.byref(value), ctypes.sizeof(value))


def _layout(card: Card, x: plan.Matrices, rows: int, columns: int, batches: int) -> Owned:
    extents = (rows, columns) if x.transposed else (columns, rows)
    handle = created(library.cublasLtMatrixLayoutCreate, DATA_TYPES[x.dtype][1], *extents, x.leading)
    layout, setter = Owned(card, handle, library.cublasLtMatrixLayoutDestroy), library.cublasLtMatrixLayoutSetAttribute
    if batches > 1:
        _set(setter, layout, C.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, ctypes.c_int32(batches))
        _set(setter, layout, C.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, ctypes.c_int64(x.batch_stride))
    return layout


def _choose(card: Card, handle: int, step: plan.Matmul, descriptors: list[Owned]) -> Choice:
    preference, setter = created(library.cublasLtMatmulPreferenceCreate), library.cublasLtMatmulPreferenceSetAttribute
    settings: list[tuple[C, Any]] = [
        (C.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, ctypes.c_uint64((32 if card.capability >= 90 else 4) << 20)),
        # Partial sums are never rounded to the type of the result.
        (C.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, ctypes.c_uint32(C.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)),
    ]
    for letter, x in zip("ABCD", (step.right, step.left, step.out, step.out)):
        alignment = math.gcd(plan.ALIGNMENT, _itemsize(x) * math.gcd(x.start, x.batch_stride))
        settings.append((C[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{letter}_BYTES"], ctypes.c_uint32(alignment)))
    choice, count = Choice(), ctypes.c_int()
    try:
        for attribute, value in settings:
            setter(preference, attribute, ctypes.byref(value), ctypes.sizeof(value))
        problem = [each.handle for each in (*descriptors, descriptors[-1])]
        library.cublasLtMatmulAlgoGetHeuristic(
            handle, *problem, preference, 1, ctypes.byref(choice), ctypes.byref(count)
        )
    finally:
        library.cublasLtMatmulPreferenceDestroy(preference)
    if not count.value:
        raise JaxRuntimeError(
            f"UNIMPLEMENTED: cuBLASLt cannot multiply {step.batches} pairs of {step.left.dtype} matrices of "
            f"{step.rows} by {step.terms} and {step.terms} by {step.columns}. Convert the operands to float32."
        )
    return choice


def _prepare(card: Card, step: plan.Matmul) -> Call:
    handle = handle_for(card, library, lambda: created(library.cublasLtCreate))
    compute, scale = _COMPUTE[step.compute]
    made = created(library.cublasLtMatmulDescCreate, compute, DATA_TYPES[scale][1])
    product = Owned(card, made, library.cublasLtMatmulDescDestroy)
    for attribute, x in (C.CUBLASLT_MATMUL_DESC_TRANSA, step.right), (C.CUBLASLT_MATMUL_DESC_TRANSB, step.left):
        operation = C.CUBLAS_OP_T if x.transposed else C.CUBLAS_OP_N
        _set(library.cublasLtMatmulDescSetAttribute, product, attribute, ctypes.c_int32(operation))
    a = _layout(card, step.right, step.terms, step.columns, step.batches)
    b = _layout(card, step.left, step.rows, step.terms, step.batches)
    c = _layout(card, step.out, step.rows, step.columns, step.batches)
    choice = _choose(card, handle, step, [product, a, b, c])
    scalar = np.ctypeslib.as_ctypes_type(np.dtype(scale))
    alpha, beta, algorithm = ctypes.byref(scalar(1)), ctypes.byref(scalar(int(step.adds))), ctypes.byref(choice)
    starts = [x.start * _itemsize(x) for x in (step.out, step.left, step.right)]

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        out, left, right = (pointer + start for pointer, start in zip(pointers, starts))
        operands = alpha, right, a.handle, left, b.handle, beta, out, c.handle, out, c.handle
        library.cublasLtMatmul(handle, product.handle, *operands, algorithm, workspace, choice.workspaceSize, stream)

    return Call(run, choice.workspaceSize)


def _in_parts(card: Card, step: plan.Matmul) -> Call:
    parts = {
        first: prepare(card, step._replace(batches=min(_MOST_BATCHES, step.batches - first)))
        for first in range(0, step.batches, _MOST_BATCHES)
    }
    strides = [x.batch_stride * _itemsize(x) for x in (step.out, step.left, step.right)]

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        for first, part in parts.items():
            part.run([pointer + first * stride for pointer, stride in zip(pointers, strides)], workspace, stream)

    return Call(run, max(part.workspace for part in parts.values()))


def prepare(card: Card, step: plan.Matmul) -> Call:
    if step.batches > _MOST_BATCHES:
        return _in_parts(card, step)
    problem = (*(x[1:] for x in (step.out, step.left, step.right)), *step[3:])  # all but where the matrices are
    return card.remembered(problem, lambda: _prepare(card, step))
