"""`kernel`: one body on whole arrays, run once for each core of a mesh."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import to_array
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal, eval_jaxpr, map_equations
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import named_axis
from cotan._core.tree import tree_map
from cotan._transforms.jit import jit
from cotan.experimental.pallas._blocks import INDEX
from cotan.experimental.pallas._call import call_on_refs
from cotan.experimental.pallas._refs import empty_ref_like
from cotan.lax._refs import is_ref
from cotan.ref import freeze, new_ref


def _on_core(jaxpr: ClosedJaxpr, core: dict[Hashable, int]) -> ClosedJaxpr:
    """The jaxpr with constants in place of `axis_index`."""

    def fixed(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive is not lax.axis_index_p or eqn.params["axis_name"] not in core:
            return [eqn]
        index = Literal(to_array(np.int32(core[eqn.params["axis_name"]])), INDEX)
        return [JaxprEqn([index], eqn.outvars, lax.copy_p, {})]

    return map_equations(jaxpr, fixed)


def _run_on_cores(body: Callable[..., Any], mesh: Any, *refs: Any) -> None:
    def flat() -> list[Any]:
        call_on_refs(body, *refs)
        return []

    with contextlib.ExitStack() as stack:
        for axis in mesh.shape.items():
            stack.enter_context(named_axis(*axis))
        traced = ClosedJaxpr(*trace_to_jaxpr(flat, []))
    for position in itertools.product(*map(range, mesh.shape.values())):
        eval_jaxpr(_on_core(traced, dict(zip(mesh.shape, position))).jaxpr, traced.consts)


def kernel(
    body: Any = None,
    out_type: Any = (),
    *,
    mesh: Any,
    scratch_types: Any = (),
    compiler_params: Any = None,
    interpret: Any = False,
    cost_estimate: Any = None,
    debug: bool = False,
    name: str | None = None,
    metadata: dict[str, str] | None = None,
) -> Any:
    """A function that runs `body(*input_refs, *output_refs, *scratch_refs)` for each core of `mesh`, one after another.

    `mesh.shape` maps names to sizes, and `lax.axis_index(name)` tells a core which it is. A list of bodies takes a list
    of meshes. Without `body` this is a decorator. The arguments after `scratch_types` change nothing.
    """
    if body is None:
        return functools.partial(kernel, out_type=out_type, mesh=mesh, scratch_types=scratch_types)
    pairs = [(body, mesh)] if callable(body) else list(zip(body, mesh, strict=True))

    def call(*args: Any) -> Any:
        inputs = tree_map(lambda x: x if is_ref(x) else new_ref(x), args)
        outputs = tree_map(empty_ref_like, tuple(out_type) if isinstance(out_type, list) else out_type)
        for pair in pairs:
            _run_on_cores(*pair, inputs, outputs, tree_map(empty_ref_like, scratch_types))
        return tree_map(freeze, outputs)

    return jit(call)
