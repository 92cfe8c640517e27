"""Cotan: JAX's programming model on its own compiler. Use it as `import cotan as jax`."""

from cotan import _wiring as _wiring

__version__ = "0.1.0"
