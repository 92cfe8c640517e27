"""How each primitive is written in StableHLO. Importing this package enters every rule."""

from cotan._backends.xla.rules import arrays, collectives, control, elementwise, linalg, products, reductions

__all__ = ["arrays", "collectives", "control", "elementwise", "linalg", "products", "reductions"]
