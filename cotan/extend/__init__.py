"""The parts of Cotan that libraries build on: primitives, jaxprs, traces and generators."""

from cotan._core.lazy import lazy_attributes as _lazy_attributes

__getattr__ = _lazy_attributes(__name__, ("backend", "core", "linear_util", "random", "source_info_util"))
