"""The options as command-line flags, for programs that are built on Abseil."""

import functools
import sys

from absl import app, flags

from cotan._core.config import registry

_DEFINE = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    str: flags.DEFINE_string,
    type(None): flags.DEFINE_string,
}


@functools.cache
def define_flags() -> None:
    """Give each option a flag, which takes effect once the command line has been parsed."""
    for name, option in registry.items():
        if (define := _DEFINE.get(type(option.default))) is not None:
            define(name, option.default, option.__doc__)
    app.call_after_init(_apply_flags)


def _apply_flags() -> None:
    for name, option in registry.items():
        if name in flags.FLAGS and flags.FLAGS[name].present:
            option.set(flags.FLAGS[name].value)


@functools.cache
def parse_flags() -> None:
    """Apply the options that the command line sets, and leave its other arguments for later."""
    define_flags()
    own = [word for word in sys.argv[1:] if word.startswith(("--jax_", "--nojax_", "--cotan_", "--nocotan_"))]
    flags.FLAGS(["cotan", *own], known_only=True)
    _apply_flags()
