"""Run code that was written for JAX, and the libraries it uses, with `import jax` meaning Cotan."""

from cotan.compat._alias import install

__all__ = ["install"]
