"""From a jaxpr to a graph. Importing the modules here enters their rules in `walker.RULES`."""

from cotan._compiler.translate import arithmetic, arrays, contraction, control
from cotan._compiler.translate.walker import translate

__all__ = ["arithmetic", "arrays", "contraction", "control", "translate"]
