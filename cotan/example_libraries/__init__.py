"""Two small libraries to learn from: `stax` for layers and `optimizers` for training them."""

from cotan._core.lazy import lazy_attributes

__all__ = ["optimizers", "stax"]
__getattr__ = lazy_attributes(__name__, __all__)
