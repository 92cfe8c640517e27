"""NumPy's linear algebra. Functions of matrices take batches of them along any leading axes."""

from cotan.numpy.linalg._decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from cotan.numpy.linalg._determinants import det, slogdet
from cotan.numpy.linalg._inverses import inv, matrix_power, solve, tensorinv, tensorsolve
from cotan.numpy.linalg._least_squares import lstsq, pinv
from cotan.numpy.linalg._norms import cond, matrix_norm, matrix_rank, norm, vector_norm
from cotan.numpy.linalg._products import (
    cross,
    diagonal,
    matmul,
    matrix_transpose,
    multi_dot,
    outer,
    tensordot,
    trace,
    vecdot,
)

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
