"""A description of the installation, for bug reports."""

import importlib.metadata
import os
import platform

import cotan


def print_environment_info(return_string: bool = False) -> str | None:
    """Print, or return, the versions, devices and environment variables that decide how Cotan behaves."""
    facts = {
        "cotan": cotan.__version__,
        **{name: importlib.metadata.version(name) for name in ("numpy", "llvmlite", "scipy")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "devices": cotan.devices(),
        **{name: value for name, value in os.environ.items() if name.startswith(("JAX_", "COTAN_", "XLA_"))},
    }
    text = "\n".join(f"{name}: {value}" for name, value in facts.items())
    if return_string:
        return text
    print(text)
    return None
