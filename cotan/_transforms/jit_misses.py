"""Why a jitted function had to be traced again."""

import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any

from cotan._core import config
from cotan._core.source import user_source
from cotan._core.staging import describe_function
from cotan._transforms.jit_arguments import argument_name, leaf_names

WARN_AFTER = 64  # traces of one function
_COMPARED = 32  # of the latest signatures


def _differences(function: Callable[..., Any], old: Any, new: Any) -> list[str]:
    found = []
    names = leaf_names(function, new.tree)
    if old.tree != new.tree:
        changed = sorted(set(leaf_names(function, old.tree)) ^ set(names))
        where = f"at {', '.join(changed[:5])}" if changed else f"from {old.tree} to {new.tree}"
        found.append(f"the structure of the arguments changed {where}")
    else:
        for name, before, after in zip(names, old.avals, new.avals):
            if before is not after:
                texts = [x.str_short() + " (weakly typed)" * getattr(x, "weak_type", False) for x in (before, after)]
                found.append(f"the argument {name} changed from {texts[0]} to {texts[1]}")
    earlier = {static[0]: static for static in old.statics}
    for static in new.statics:
        if static[0] in earlier and earlier[static[0]] != static:
            name, before = argument_name(function, static[0]), earlier[static[0]][2]
            found.append(f"the static argument {name} changed from {before!r:.200} to {static[2]!r:.200}")
    for name, before, after in zip(config.traced_names(), old.options, new.options):
        if before != after:
            found.append(f"the option {name} changed from {before} to {after}")
    if old.axes != new.axes:
        found.append(f"the named axes in scope changed from {old.axes} to {new.axes}")
    return found or ["other arguments are static"]


def _reasons(function: Callable[..., Any], signature: Any, known: Collection[Any]) -> list[str]:
    """How a call differs from the most similar of the recent ones."""
    recent = [old for old in list(known)[: -_COMPARED - 1 : -1] if old is not signature]
    found = (_differences(function, old, signature) for old in recent)
    return min(found, key=len, default=["it has not been called before"])


def explain_miss(function: Callable[..., Any], signature: Any, known: Collection[Any]) -> None:
    """Log the reason for a new trace, if asked to."""
    if config.explain_cache_misses.value:
        reasons = "; ".join(_reasons(function, signature, known))
        logging.getLogger("cotan").warning(
            "TRACING CACHE MISS at %s for %s, because %s.", user_source(), describe_function(function), reasons
        )


def warn_if_many(function: Callable[..., Any], signature: Any, known: Collection[Any]) -> None:
    """Warn about a function that keeps being traced. `known` has the new trace, so a warning that raises comes once."""
    if len(known) == WARN_AFTER and (source := user_source()) is not None:
        message = (
            f"{describe_function(function)} has been traced {WARN_AFTER} times, this time because "
            f"{_reasons(function, signature, known)[0]}. Each one compiles anew: pad arrays to a few shapes, and pass "
            "changing values as arrays. jax_explain_cache_misses logs every reason."
        )
        warnings.warn_explicit(message, UserWarning, source.file, source.line)
