"""Symbolic sizes: integer expressions in variables that stand for any size of at least 1."""

from cotan._core.sizes import definitely, is_symbolic, max_dim, min_dim
from cotan._core.symbolic.dim import Dim, SymbolicDim, SymbolicScope, evaluate, variable
from cotan._core.symbolic.parsing import parse_dim, parse_shape
from cotan._core.symbolic.solving import solve

__all__ = [
    "Dim",
    "SymbolicDim",
    "SymbolicScope",
    "definitely",
    "evaluate",
    "is_symbolic",
    "max_dim",
    "min_dim",
    "parse_dim",
    "parse_shape",
    "solve",
    "variable",
]
