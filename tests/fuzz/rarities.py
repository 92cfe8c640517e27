"""Functions for probes to call, where a primitive takes more than one expression to reach. Only Cotan runs them."""

import numpy as np
import stored_programs

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan.experimental import checkify, io_callback
from cotan.experimental import pallas as pl
from cotan.extend import linear_util
from cotan.extend.core.primitives import call_p, closed_call_p
from cotan.lax._attention import fused_attention
from cotan.program._primitives import label_p, sparse_cross_entropy_p


def stored(name):
    """The results of one of the fixed functions that between them use every primitive of the wire format."""
    function, *args = stored_programs.CASES[name]
    return cotan.tree.leaves(function(*map(jnp.asarray, args)))


def through_ref(x, y):
    cell = cotan.new_ref(x)

    def step(n, total):
        cell[n] = cell[n - 1] * 0.5 + y[0]
        return total + cell[0]

    return lax.fori_loop(0, min(x.shape[0], 3), step, y[0]), cell[...]


def in_blocks(x, y):
    def kernel(x, y, out):
        out[...] = x[...] * y[...] + pl.program_id(0)

    block = pl.BlockSpec((8,), lambda n: (n,))
    call = pl.pallas_call(kernel, x.ravel(), grid=(pl.cdiv(x.size, 8),), in_specs=[block, block], out_specs=block)
    return call(x.ravel(), y.ravel())


def with_effects(x):
    cotan.debug.callback(lambda x: None, x)
    checkify.debug_check(jnp.isfinite(x).all(), "x is not finite")
    with cotan.debug_nans(True):
        return io_callback(np.square, x, x + 1)


def marked_calls(x):
    for primitive in call_p, closed_call_p:
        (x,) = primitive.bind(x, subfuns=(linear_util.wrap_init(lambda x: [x * 2]),))
    return label_p.bind(lax.device_put_p.bind(x, devices=(None,))[0], name="doubled")


def with_lean_forward_rule(x):
    function = cotan.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (slope * g,), optimize_remat=True)
    return cotan.value_and_grad(lambda x: cotan.checkpoint(function)(x).sum())(x)[1]


def attention_gradients(q, causal):
    tiled = lambda q: cotan.nn.dot_product_attention(q, q[:, ::-1], q * q, is_causal=causal)
    fused = lambda q: fused_attention(q, q[:, ::-1], q * q, 0.5, causal)
    return cotan.jvp(tiled, (q,), (q,)), [cotan.vjp(f, q)[1](q) for f in (tiled, fused)]


def cross_entropy(b):
    return sparse_cross_entropy_p.bind(b, jnp.argmin(b, -1).astype("int32"), axis=b.ndim - 1)


def ragged_exchange(x):
    def member(rows):
        n, ones = lax.axis_index("i"), jnp.ones(2, "int32")
        return lax.ragged_all_to_all(rows, -rows, jnp.arange(2, dtype="int32"), ones, ones * n, ones, axis_name="i")

    rows = jnp.resize(x, (2, 3, x.shape[-1]))
    return cotan.vmap(member, axis_name="i")(rows)


def onto_winners(x, y):
    scalar = np.zeros((), x.dtype)
    select, scatter = (cotan.make_jaxpr(f)(scalar, scalar).jaxpr for f in (lax.ge, lax.add))
    functions = {"select_jaxpr": select, "select_consts": (), "scatter_jaxpr": scatter, "scatter_consts": ()}
    windows = {"window_dimensions": (3,), "window_strides": (1,), "padding": ((1, 1),)}
    return lax.select_and_scatter_p.bind(x.ravel(), y.ravel(), scalar, **functions, **windows)
