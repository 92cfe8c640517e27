"""Derivatives of your own."""

from cotan._transforms.custom import (
    closure_convert,
    custom_gradient,
    custom_vjp_primal_tree_values,
    zero_from_primal,
)
from cotan._transforms.linear_call import linear_call
from cotan.lax._custom_call import custom_jvp_call_p, custom_vjp_call_p
from cotan.lax._custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_jvp, custom_vjp
from cotan.lax._remat_opt import remat_opt_p

__all__ = [
    "CustomVJPPrimal",
    "SymbolicZero",
    "closure_convert",
    "custom_gradient",
    "custom_jvp",
    "custom_jvp_call_p",
    "custom_vjp",
    "custom_vjp_call_p",
    "custom_vjp_primal_tree_values",
    "linear_call",
    "remat_opt_p",
    "zero_from_primal",
]
