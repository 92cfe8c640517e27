"""Methods for matrices that are too large to store whole."""

from cotan.scipy.sparse import linalg

__all__ = ["linalg"]
