"""Modules that load when they are first used, so that `import cotan` stays quick."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A context for large imports. What they make lives for ever, so searching it for garbage is wasted time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():
                # This pair moves every object to the oldest generation without looking at it.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _load(module: str) -> Any:
    with contextlib.nullcontext() if module in sys.modules else without_collection():
        return importlib.import_module(module)


def lazy_attributes(
    package: str, submodules: Iterable[str], names: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A `__getattr__` for a package. `names` maps an attribute to the module that defines it."""

    def __getattr__(name: str) -> Any:
        if name in submodules:
            return _load(f"{package}.{name}")
        if names is None or name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(_load(names[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return __getattr__
