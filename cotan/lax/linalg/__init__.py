"""Matrix factorisations and solvers. Each takes a matrix, or a batch of them along any leading axes."""

from cotan.lax.linalg._cholesky import (
    cholesky,
    cholesky_p,
    cholesky_update,
    cholesky_update_p,
    symmetric_product,
    symmetric_product_p,
)
from cotan.lax.linalg._eigen import EighImplementation, EigImplementation, eig, eig_p, eigh, eigh_p
from cotan.lax.linalg._lu import lu, lu_p, lu_pivots_to_permutation, lu_pivots_to_permutation_p
from cotan.lax.linalg._polar import qdwh
from cotan.lax.linalg._qr import householder_product, householder_product_p, ormqr, ormqr_p, qr, qr_p
from cotan.lax.linalg._similarity import hessenberg, hessenberg_p, schur, schur_p, tridiagonal, tridiagonal_p
from cotan.lax.linalg._svd import SvdAlgorithm, svd, svd_p
from cotan.lax.linalg._triangular import triangular_solve, triangular_solve_p
from cotan.lax.linalg._tridiagonal import tridiagonal_solve, tridiagonal_solve_p

__all__ = [
    "EigImplementation",
    "EighImplementation",
    "SvdAlgorithm",
    "cholesky",
    "cholesky_p",
    "cholesky_update",
    "cholesky_update_p",
    "eig",
    "eig_p",
    "eigh",
    "eigh_p",
    "hessenberg",
    "hessenberg_p",
    "householder_product",
    "householder_product_p",
    "lu",
    "lu_p",
    "lu_pivots_to_permutation",
    "lu_pivots_to_permutation_p",
    "ormqr",
    "ormqr_p",
    "qdwh",
    "qr",
    "qr_p",
    "schur",
    "schur_p",
    "svd",
    "svd_p",
    "symmetric_product",
    "symmetric_product_p",
    "triangular_solve",
    "triangular_solve_p",
    "tridiagonal",
    "tridiagonal_p",
    "tridiagonal_solve",
    "tridiagonal_solve_p",
]
