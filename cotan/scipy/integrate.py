"""Integration of sampled functions."""

from cotan.numpy import trapezoid

__all__ = ["trapezoid"]
