"""Policies for `checkpoint`. Each takes a primitive, its input types and parameters, and says whether to store."""

from typing import Any, NamedTuple

from cotan._core.primitive import Primitive
from cotan.lax._remat import Policy, Recompute, Saveable, name_p

__all__ = [
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
    "offload_dot_with_no_batch_dims",
    "save_and_offload_only_these_names",
    "save_any_names_but_these",
    "save_anything_except_these_names",
    "save_from_both_policies",
    "save_only_these_names",
]


class Offloadable(NamedTuple):
    """A policy's answer "store it in the memory `dst`". A CPU has one memory, so the value is simply stored."""

    src: str
    dst: str


def everything_saveable(*args: Any, **params: Any) -> bool:
    """Store whatever the backward pass needs, as if there were no checkpoint."""
    return True


def nothing_saveable(*args: Any, **params: Any) -> bool:
    """Store only the inputs. This is the default."""
    return False


def dots_saveable(prim: Primitive, *args: Any, **params: Any) -> bool:
    """Store the results of contractions and convolutions."""
    return prim.name in ("dot_general", "conv_general_dilated")


def dots_with_no_batch_dims_saveable(prim: Primitive, *args: Any, **params: Any) -> bool:
    """Store the results of contractions without batch axes: a transformer's projections, but not its attention."""
    return prim.name == "dot_general" and not any(params["dimension_numbers"][1])


checkpoint_dots = dots_saveable
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Policy:
    """Offload what `dots_with_no_batch_dims_saveable` stores."""
    place = Offloadable(offload_src, offload_dst)
    return lambda prim, *args, **params: place if dots_with_no_batch_dims_saveable(prim, **params) else Recompute


def save_only_these_names(*names_which_can_be_saved: str) -> Policy:
    """Store only the values that `checkpoint_name` gave one of these names."""
    return lambda prim, *args, **params: prim is name_p and params["name"] in names_which_can_be_saved


def save_any_names_but_these(*names_not_to_save: str) -> Policy:
    """Store only the values that `checkpoint_name` gave some other name."""
    return lambda prim, *args, **params: prim is name_p and params["name"] not in names_not_to_save


def save_anything_except_these_names(*names_not_to_save: str) -> Policy:
    """Store any value, named or not, unless it has one of these names."""
    return lambda prim, *args, **params: prim is not name_p or params["name"] not in names_not_to_save


def save_and_offload_only_these_names(
    *, names_which_can_be_saved: Any, names_which_can_be_offloaded: Any, offload_src: str, offload_dst: str
) -> Policy:
    """Store the values with the first names, offload those with the second, and compute all others again."""
    if both := set(names_which_can_be_saved) & set(names_which_can_be_offloaded):
        raise ValueError(f"The names should be exclusive, but {sorted(both)} are both to be saved and offloaded.")
    choices: dict[str, Any] = dict.fromkeys(names_which_can_be_saved, Saveable)
    choices |= dict.fromkeys(names_which_can_be_offloaded, Offloadable(offload_src, offload_dst))
    return lambda prim, *args, **params: choices.get(params["name"], Recompute) if prim is name_p else Recompute


def save_from_both_policies(policy_1: Policy, policy_2: Policy) -> Policy:
    """Store what either policy stores."""
    return lambda prim, *args, **params: policy_1(prim, *args, **params) or policy_2(prim, *args, **params)
