"""A whole jaxpr as a StableHLO module."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from cotan._backends.xla import rules, syntax  # noqa: F401
from cotan._backends.xla.writer import Writer, declaration, indented
from cotan._core import config, dtypes
from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray
from cotan._core.devices import host
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.trace import set_current_trace
from cotan.interpreters import partial_eval as pe
from cotan.lax._typed import cast

_REPLICA = ShapedArray((), dtypes.uint32)


class Module(NamedTuple):
    """`main` takes the jaxpr's inputs and then `constants`. Each callback comes with its input and output types.

    If there are callbacks, `main` has one more output, which is ready when they have all been called.
    """

    text: str
    inputs: Sequence[ShapedArray]
    outputs: Sequence[ShapedArray]
    constants: Sequence[ArrayImpl]
    callbacks: Sequence[tuple[Callable[..., Any], list[Any], list[Any]]]


def lower(
    jaxpr: ClosedJaxpr,
    name: str = "main",
    donated: Collection[int] = (),
    *,
    replicas: int | None = None,
    hoists: bool = False,
    located: bool = False,
    calls_python: bool = True,
) -> Module:
    """With `replicas`, that many devices run the program, and its first input, which `main` lacks, says which one."""
    w = Writer(hoists, located, calls_python)
    parameters = list(map(w.parameter, jaxpr.in_avals[replicas is not None :]))
    # The jaxpr has its checks already, and the indices that rules make need none.
    with set_current_trace(w), host, config.check_bounds(False):
        live = pe.dce_closed_jaxpr(jaxpr, [True] * len(jaxpr.outvars), True)[0]
        position = [] if replicas is None else [cast(w.op("replica_id", out=_REPLICA), dtypes.int32)]
        results = w.walk(live, position + parameters)
        outputs = list(map(w.value, results + [w.order] * bool(w.callbacks)))
    parameters += [x for x, _ in w.hoisted]
    inputs = [declaration(x) + " {jax.buffer_donor = true}" * (n in donated) for n, x in enumerate(parameters)]
    types = ", ".join(syntax.tensor_type(x.aval) for x in outputs)
    last = f"return {', '.join(x.name for x in outputs)} : {types}" if outputs else "return"
    main = [
        f"func.func public @main({', '.join(inputs)}) -> ({types}) {{",
        indented([*w.preamble, *w.lines, last]),
        "}",
    ]
    counts = f"mhlo.num_partitions = 1 : i32, mhlo.num_replicas = {replicas or 1} : i32"
    text = f"module @jit_{syntax.symbol(name)} attributes {{{counts}}} {{\n{indented(main)}\n}}\n"
    return Module(
        text, [x.aval for x in parameters], [x.aval for x in outputs], [array for _, array in w.hoisted], w.callbacks
    )
