"""Modules that load when they are first used, so that `import cotan` stays quick."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def lazy_attributes(
    package: str, submodules: Iterable[str], names: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A `__getattr__` for a package. `names` maps an attribute to the module that defines it."""

    def __getattr__(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f"{package}.{name}")
        if names is None or name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(names[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return __getattr__
