"""`pallas_call`: check the specs, trace the kernel on Refs to one step's blocks, and bind the primitive."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, function_name, hoist_tracers, trace_to_jaxpr
from cotan._core.trace import Tracer
from cotan._core.tree import PyTreeDef, broadcast_prefix, leaf_paths, tree_flatten, tree_map
from cotan._transforms.jit import jit
from cotan.experimental.pallas._blocks import INDEX, Blocking, blocking
from cotan.experimental.pallas._loops import GridMapping, pallas_call_p
from cotan.experimental.pallas._position import inside_grid
from cotan.experimental.pallas._refs import array_type
from cotan.experimental.pallas._schedule import Grid, schedule
from cotan.experimental.pallas._specs import GridSpec, NoBlockSpec, no_block_spec
from cotan.lax._bodies import rewired
from cotan.lax._convert import convert
from cotan.lax._refs import is_ref
from cotan.ref import new_ref


def _as_tuple(x: Any) -> Any:
    return tuple(x) if isinstance(x, list) else x


def _grid_size(size: Any) -> int | None:
    if isinstance(size, Tracer) and not size.shape and size.aval.kind in "iu":
        return None
    if not hasattr(size, "__index__") or not 0 <= operator.index(size) < 2**31:
        raise ValueError(with_user_line(f"The sizes of a grid must be integers from 0 to 2**31 - 1, but got {size}."))
    return operator.index(size)


def _blockings(role: str, specs: Any, tree: PyTreeDef, avals: Sequence[ShapedArray], rank: int) -> list[Blocking]:
    try:
        leaves = broadcast_prefix(_as_tuple(specs), tree)
    except ValueError:
        raise ValueError(
            with_user_line(
                f"The specs of the {role} must have their structure, {tree}, but have {tree_flatten(specs)[1]}. "
                "Give one BlockSpec for each array; `BlockSpec()` stands for all of it."
            )
        ) from None
    return [blocking(role + path, spec, aval, rank) for path, spec, aval in zip(leaf_paths(tree), leaves, avals)]


def _aliases(
    given: Mapping[int, int], inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]
) -> tuple[Any, ...]:
    sources: list[int | None] = [None] * len(outputs)
    for source, target in given.items():
        problem = f"input_output_aliases maps input {source} to output {target}"
        if source not in range(len(inputs)) or target not in range(len(outputs)) or sources[target] is not None:
            raise ValueError(
                with_user_line(
                    f"{problem}, but each of the {len(outputs)} outputs can have one of {len(inputs)} inputs."
                )
            )
        if inputs[source] != outputs[target]:
            raise ValueError(with_user_line(f"{problem}, but their types differ: {inputs[source]}, {outputs[target]}."))
        sources[target] = source
    return tuple(sources)


def call_on_refs(kernel: Callable[..., Any], inputs: Sequence[Any], outputs: Any, scratch: Any) -> None:
    """Call a kernel on its trees of Refs. A tuple of outputs is spread out, and a mapping of scratch is by name."""
    by_position, by_name = ((), scratch) if isinstance(scratch, Mapping) else (scratch, {})
    result = kernel(*inputs, *(outputs if isinstance(outputs, tuple) else (outputs,)), *by_position, **by_name)
    if result is not None:
        raise ValueError(
            with_user_line(
                f"The kernel {function_name(kernel)} should return None, but returns {result!r:.100}. "
                "Write its results to the Refs of the outputs."
            )
        )


def _trace_step(
    kernel: Callable[..., Any], grid: Grid, tree: PyTreeDef, avals: Sequence[ShapedArray]
) -> tuple[ClosedJaxpr, list[Any], list[bool]]:
    """The jaxpr that `GridMapping` describes, the tracers that the kernel closes over, and which Refs it writes to."""
    unknown = grid.count(None)
    written: list[bool] = []

    def step(*args: Any) -> list[Any]:
        ids, sizes, blocks = split_list(args, len(grid), unknown)
        refs, remaining = list(map(new_ref, blocks)), iter(sizes)
        with inside_grid(ids, [next(remaining) if size is None else size for size in grid]):
            call_on_refs(kernel, *tree.unflatten(refs))
        values = [ref[...] for ref in refs]
        written.extend(new is not old for new, old in zip(values, blocks))
        return select(written, values)

    leading = len(grid) + unknown
    jaxpr, closure = hoist_tracers(
        *trace_to_jaxpr(step, [INDEX] * leading + list(avals), DebugInfo("pallas_call", kernel))
    )
    if any(map(is_ref, closure)):
        raise ValueError(with_user_line("A kernel cannot use a Ref from outside. Pass `ref[...]` as an input."))
    closed, scalars, blocks = split_list(jaxpr.invars, len(closure), leading)
    return rewired(jaxpr, scalars + closed + blocks), closure, written


def pallas_call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    grid_spec: GridSpec | None = None,
    grid: Any = (),
    in_specs: Any = no_block_spec,
    out_specs: Any = no_block_spec,
    scratch_shapes: Any = (),
    input_output_aliases: Mapping[int, int] = {},
    debug: bool = False,
    interpret: Any = False,
    name: str | None = None,
    compiler_params: Any = None,
    cost_estimate: Any = None,
    metadata: dict[str, str] | None = None,
) -> Callable[..., Any]:
    """A function that runs `kernel(*input_refs, *output_refs, *scratch_refs)` once for each point of `grid`.

    The result is that of running the points in row-major order; those that the specs show to be independent run in
    parallel. An output starts as the input that `input_output_aliases` maps to it, or else as NaN. `debug` prints the
    kernel and its schedule. The kernel is always compiled: `interpret` and the last three arguments change nothing.
    """
    spec = GridSpec(grid, in_specs, out_specs, scratch_shapes)
    if grid_spec is not None:
        if spec.grid or spec.scratch_shapes or not all(isinstance(x, NoBlockSpec) for x in (in_specs, out_specs)):
            raise ValueError(
                with_user_line("With a grid_spec, leave out grid, in_specs, out_specs and scratch_shapes.")
            )
        spec = grid_spec
    if not isinstance(spec.in_specs, (tuple, list, NoBlockSpec)):
        raise ValueError(with_user_line(f"in_specs must be a tuple or a list, but got {spec.in_specs!r:.200}."))
    sizes, aliases = tuple(map(_grid_size, spec.grid)), dict(input_output_aliases)
    out_avals, out_tree = tree_flatten(tree_map(array_type, _as_tuple(out_shape)))
    scratch, scratch_tree = tree_flatten(tree_map(array_type, spec.scratch_shapes))

    def call(*args: Any) -> Any:
        leaves, in_tree = tree_flatten(args)
        if any(map(is_ref, leaves)):
            raise TypeError(with_user_line("The inputs of a pallas_call are arrays. Pass `ref[...]` for a Ref."))
        inputs = [convert(x, typeof(x).dtype) for x in leaves]
        in_avals = list(map(array_type, inputs))
        blockings = _blockings("inputs", spec.in_specs, in_tree, in_avals, len(sizes))
        blockings += _blockings("outputs", spec.out_specs, out_tree, out_avals, len(sizes))
        sources = _aliases(aliases, in_avals, out_avals)
        tree = tree_flatten((args, out_tree.unflatten(out_avals), scratch_tree.unflatten(scratch)))[1]
        jaxpr, closure, written = _trace_step(kernel, sizes, tree, [x.block_aval for x in blockings] + scratch)
        of_arrays, of_scratch = split_list(written, len(blockings))
        plan = schedule(jaxpr, sizes, select(of_arrays, blockings), of_scratch)
        mapping = GridMapping(sizes, tuple(blockings), sources, tuple(scratch), tuple(written), *plan)
        if debug:
            print(f"{call.__name__}: {mapping}\n{jaxpr}")
        unknown = [jnp.asarray(x, dtypes.int32) for x, size in zip(spec.grid, sizes) if size is None]
        results = pallas_call_p.bind(*unknown, *closure, *inputs, jaxpr=jaxpr, grid_mapping=mapping, name=call.__name__)
        return out_tree.unflatten(results)

    call.__name__ = name or function_name(kernel)
    return jit(call)
