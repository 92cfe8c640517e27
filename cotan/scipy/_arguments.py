"""What several of SciPy's modules do to their arguments and results."""

from typing import Any

from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan.lax._convert import convert


def check_option(name: str, value: Any, *allowed: Any) -> None:
    """Refuse a value that is none of those allowed for the argument `name`."""
    if value not in allowed:
        raise ValueError(with_user_line(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}."))


def strong(x: Array) -> Array:
    """`x` without a weak type, for the functions whose results never have one in JAX."""
    return convert(x, x.dtype)
