"""Small functions that between them use every primitive of the wire format."""

import functools

import numpy as np
from meshes import mesh_of

import cotan
import cotan.numpy as jnp
import cotan.scipy.linalg
from cotan import lax, program, random
from cotan.ad_checkpoint import checkpoint_name
from cotan.custom_batching import sequential_vmap
from cotan.custom_derivatives import linear_call
from cotan.experimental import sparse
from cotan.extend.random import threefry2x32_p
from cotan.lax import linalg
from cotan.lax._elementwise import Elementwise
from cotan.lax._threefry import threefry_p
from cotan.lax.linalg._qr import geqp3_p
from cotan.program._tracing import from_jaxpr
from cotan.program._wire import catalogue
from cotan.sharding import AxisType, NamedSharding
from cotan.sharding import PartitionSpec as P

RNG = np.random.default_rng(0)
U, V = RNG.uniform(0.1, 0.7, (2, 2, 3)).astype(np.float32)
A = np.float32([[3, 1, -0.5], [1, 2, 1], [-0.5, 1, 5]])
LARGE = (RNG.standard_normal((10, 10)) + 9 * np.eye(10)).astype(np.float32)  # too large to be factored inline
IMAGE = RNG.standard_normal((1, 2, 4, 5)).astype(np.float32)
I = np.int32([[1, 0, 2], [5, -1, 1]])
PLACES = np.int32([1, 0, 1])
WINDOWS = {"window_dimensions": (2, 2), "window_strides": (1, 1), "padding": ((0, 0), (1, 0))}


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, **WINDOWS)


@cotan.custom_vjp
def clipped_gradient(x, limit):
    return x * x


clipped_gradient.defvjp(
    lambda x, limit: (x * x, (x, limit)), lambda saved, g: (jnp.clip(2 * saved[0] * g, -saved[1], saved[1]), None)
)


@cotan.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda t, out, x: t * jnp.cos(x))


def countdown(x):
    return lax.while_loop(lambda c: c < 3, lambda c: c * 1.5 + 0.1, x)


def collectives(x):
    names = lax.axis_index("i") + lax.pmax(x, "i") + lax.pmin(x, "i") + lax.psum(x, "i")
    moved = lax.ppermute(x, "i", [(0, 1), (1, 0)]) + lax.all_to_all(x, "i", 1, 1, tiled=True)
    return names + moved + lax.psum_scatter(lax.all_gather(x, "i"), "i")


def on_devices(check_vma):
    mapped = functools.partial(cotan.shard_map, mesh=mesh_of(i=2), in_specs=P("i"), out_specs=P("i"))
    return mapped(collectives, check_vma=check_vma)


def explicit(x):
    mesh = mesh_of(AxisType.Explicit, i=2)
    x = cotan.reshard(x, NamedSharding(mesh, P(None, "i")))
    return jnp.sin(x).T.sum(1), jnp.dot(x, x.T, out_sharding=NamedSharding(mesh, P()))


def newton(function, x):
    return lax.fori_loop(0, 8, lambda _, x: x - function(x) / cotan.grad(function)(x), x)


def through_ref(x):
    cell = cotan.new_ref(x)
    cotan.jit(lambda: cotan.ref.set(cell, 0, cell[1] * 2))()
    return cell[...]


def attention(x):
    return cotan.nn.dot_product_attention(x, jnp.sin(x), x * 2, is_causal=True)


CASES = {
    "views": (lambda x: (x.T.reshape(1, 6).squeeze(0)[::-1], jnp.tile(x, (2, 1)), x[:, None] + x, x[:, ::2]), U),
    "reshape": (lambda x: (lax.reshape(x, (6,), (1, 0)), lax.broadcast(x, (2,)), lax.iota("int8", 3)), U),
    "pieces": (
        lambda x: (jnp.concatenate([x, x], 1), jnp.stack([x, -x], 1), lax.split(x, (1, 2), 1), jnp.unstack(x)),
        U,
    ),
    "pad": (lambda x: (lax.pad(x, 1.0, [(1, -1, 1), (0, 2, 0)]), lax.pad(x, x[0, 0], [(0, 1, 0), (-1, 2, 0)])), U),
    "dynamic": (
        lambda x, i: (lax.dynamic_slice(x, i[1, :2], (1, 2)), lax.dynamic_update_slice(x, x[:1, :2], i[0, 1:])),
        U,
        I,
    ),
    "gather": (lambda x, i: [x.at[:, i].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")], U, I),
    "take": (lambda x, i: jnp.take_along_axis(x, i, 1), U, I),
    "scatter": (
        lambda x, y, i: (x.at[:, i[0]].set(y), x.at[:, i[1]].add(y, mode="clip"), x.at[:, i[1]].subtract(y)),
        U,
        V,
        I,
    ),
    "scatters": (lambda x, y: [getattr(x.at[:, PLACES], how)(y) for how in ("multiply", "min", "max")], U, V),
    "scatter_apply": (lambda x: x.at[:, PLACES].apply(lambda y: y * 2 + 1), U),
    "reductions": (lambda x: (x.sum(0), x.prod(), x.max(1), x.min(), x.argmax(0), x.argmin(1), (x > 0.3).all(0)), U),
    "bit_reductions": (
        lambda i: (lax.reduce_or(i, (0,)), lax.reduce_xor(i, (1,)), lax.reduce(i, 1, lambda a, b: a * b, (1,))),
        I,
    ),
    "cumulative": (lambda x: [f(x, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)], U),
    "order": (
        lambda x: (jnp.argsort(x), lax.top_k(x, 2), lax.approx_max_k(x, 1), jnp.searchsorted(jnp.sort(x[0]), x)),
        U,
    ),
    "dot": (lambda x, y: (x @ y.T, jnp.einsum("ij,ij->i", x, y, precision="highest")), U, V),
    "algorithm": (lambda x: lax.dot(x, x.T, precision=lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)), U),
    "convolution": (lambda x: lax.conv_general_dilated(x, x[..., :2, :2], (1, 2), [(1, 0), (0, 1)], (2, 1)), IMAGE),
    "pooling": (
        lambda x: [
            lax.reduce_window(x, *how, **WINDOWS) for how in ((0.0, lax.add), (np.inf, lax.min), (1.0, lax.mul))
        ],
        U,
    ),
    "pooling_derivatives": (
        lambda x, t: (cotan.jvp(pooled, (x,), (t,)), cotan.grad(lambda x: pooled(x).sum())(x)),
        U,
        V,
    ),
    "fft": (lambda x: (jnp.fft.irfft(jnp.fft.rfft(x)), jnp.conj(jnp.fft.fft(x)).imag), U),
    "select": (lambda x, i: (jnp.where(x > 0.3, x, 1), lax.select_n(i % 3, x, -x, x * x), x**3, jnp.round(x)), U, I),
    "bits": (lambda x: (x.view("uint8"), lax.reduce_precision(x, 5, 4), x.astype("int32") + 1, x + 1.0), U),
    "accuracy": (
        lambda x: (lax.exp(x, accuracy=lax.Tolerance(ulps=2)), lax.sin(x, accuracy=lax.AccuracyMode.HIGHEST)),
        U,
    ),
    "narrow": (lambda x: [x.astype(t) + np.ones(3, t) for t in ("bfloat16", "float16", "float8_e4m3fn", "int4")], U),
    "constants": (
        lambda i: (jnp.asarray([-3, 2], "int4"), np.array([True, False]), np.complex64([1j, 2]), np.zeros((0, 3)), 2.5),
        I,
    ),
    "float0": (cotan.grad(lambda i: jnp.sum(i * 1.0), allow_int=True), I),
    "scan": (lambda x: lax.scan(lambda c, row: (c * row + x[0], c.sum()), x[1], x, reverse=True), U),
    "carries": (lambda x: lax.fori_loop(0, 3, lambda i, c: c * 2 + i, x), U),
    "while": (lambda x: (countdown(x[0, 0]), cotan.vmap(countdown)(x[1])), U),
    "while_derivative": (cotan.grad(lambda x: cotan.vmap(countdown)(x).sum()), U[0]),
    "cond": (lambda x, i: lax.switch(i[0, 0], [jnp.sin, jnp.cos, lambda y: y[::-1]], x), U, I),
    "remat": (
        cotan.checkpoint(
            lambda x: jnp.sin(checkpoint_name(x * x, "square")), policy=cotan.checkpoint_policies.dots_saveable
        ),
        U,
    ),
    "remat_gradient": (cotan.grad(lambda x: cotan.checkpoint(jnp.sin, policy=lambda *_, **__: False)(x).sum()), U),
    "barriers": (lambda x: (lax.optimization_barrier(x), lax.composite(jnp.multiply, "test.product")(x, x)), U),
    "custom": (lambda x: (straight_through(x), clipped_gradient(x, 0.5), cotan.nn.softmax(cotan.nn.relu(x))), U),
    "root": (lambda a: lax.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0)), U[0, 0]),
    "linear_solve": (
        lambda a, b: lax.custom_linear_solve(lambda x: a * x, b, lambda _, y: y / a, symmetric=True),
        U,
        V,
    ),
    "keys": (
        lambda i: (random.split(random.fold_in(random.key(i[0, 0]), 1)), random.bits(random.key(3, impl="rbg"), (2,))),
        I,
    ),
    "key_data": (lambda i: random.key_data(random.wrap_key_data(i[:, :2].astype("uint32"))), I),
    "random": (functools.partial(lambda key, x: (random.normal(key, (3,)), random.gamma(key, x)), random.key(7)), U),
    "generators": (
        lambda i: (lambda w: (threefry2x32_p.bind(w, w, w, w), lax.rng_bit_generator(w.ravel()[:4], (3,))))(
            i.astype("uint32")
        ),
        I,
    ),
    "cholesky": (
        lambda a, x: (linalg.cholesky(a), linalg.cholesky_update(jnp.triu(a), x[0]), linalg.symmetric_product(a, a)),
        A,
        U,
    ),
    "solve": (lambda a: (jnp.linalg.solve(a, a[:, :2]), jnp.linalg.det(a), jnp.linalg.slogdet(a), linalg.lu(a)), LARGE),
    "triangular": (lambda a: linalg.triangular_solve(a, a[:, :2], left_side=True, lower=True), LARGE),
    "pivots": (lambda i: linalg.lu_pivots_to_permutation(i % 4, 4), I),
    "eigen": (lambda a: (linalg.eigh(a), jnp.linalg.eigvalsh(a), linalg.eig(a), linalg.svd(a[:, :9])), LARGE),
    "qr": (lambda a: (linalg.qr(a), linalg.qr(a, pivoting=True), jnp.linalg.qr(a, "raw")), LARGE),
    "pivoted": (lambda a: geqp3_p.bind(a), A),
    "counters": (lambda i: threefry_p.bind(*[i.astype("uint32")] * 4, output="xor"), I),
    "invariant": (
        cotan.shard_map(
            lambda x: lax.all_gather(x, "i", to="invarying"), mesh=mesh_of(i=2), in_specs=P("i"), out_specs=P()
        ),
        U,
    ),
    "reflectors": (lambda a, t: (linalg.householder_product(a, t), linalg.ormqr(a, t, a[:, :2])), LARGE, LARGE[0] / 10),
    "similarity": (lambda a: (linalg.schur(a), linalg.hessenberg(a), linalg.tridiagonal(a)), A),
    "tridiagonal": (
        lambda a: (
            linalg.tridiagonal_solve(a[0] / 9, a[1] + 3, a[2] / 9, a),
            cotan.scipy.linalg.eigh_tridiagonal(a[0], a[1, :2], eigvals_only=True),
        ),
        A,
    ),
    "shard_map": (on_devices(True), IMAGE[0, 0, :, :4]),
    "unchecked_shard_map": (on_devices(False), IMAGE[0, 0, :, :4]),
    "shard_map_gradient": (
        cotan.grad(
            lambda x, w: cotan.shard_map(
                lambda x, w: lax.psum(cotan.nn.relu(x * w).sum(), "i"),
                mesh=mesh_of(i=2),
                in_specs=(P("i"), P()),
                out_specs=P(),
            )(x, w),
            1,
        ),
        U,
        V[0],
    ),
    "constraint": (
        lambda x: lax.with_sharding_constraint(x * 2, NamedSharding(mesh_of(i=2), P("i", P.UNCONSTRAINED))),
        U,
    ),
    "explicit": (explicit, IMAGE[0, 0, :, :4]),
    # The format does not list what these use, so they are stored as their expansions.
    "ref": (through_ref, U),
    "wrappers": (
        lambda x: (sequential_vmap(jnp.sin)(x), linear_call(jnp.multiply, jnp.multiply, 2.0, x), lax.stage(x)),
        U,
    ),
    "tokens": (lambda x: (lax.dce_sink(x), lax.after_all(lax.create_token()), cotan.device_put(x))[2], U),
    "sparse": (lambda x: sparse.BCOO.fromdense(x, nse=6) @ x.T, U),
    "attention": (attention, RNG.standard_normal((1, 130, 1, 4)).astype(np.float32)),
}


def _elementwise_cases():
    samples = {"f": U, "c": (U + 1j * V).astype(np.complex64), "i": I + 2}
    own = {"round": {"rounding_method": lax.RoundingMethod(1)}}
    for name in catalogue.NAMES:
        primitive = catalogue.primitive_named(name)
        if isinstance(primitive, Elementwise) and name not in (
            "select_n",
            "integer_pow",
            "reduce_precision",
            "convert_element_type",
        ):
            args = [next(x for kind, x in samples.items() if kind in kinds) for kinds in primitive.kinds]
            yield name, (functools.partial(primitive.bind, **own.get(name, {})), *args)


ELEMENTWISE = dict(_elementwise_cases())


def traced(function, *args):
    """The program of a case, with its calls as they were traced."""
    return from_jaxpr(cotan.make_jaxpr(function)(*args))


def classifier():
    """A program that has an operation of each kind that needs no rewrite to run."""
    b = program.Builder("classifier")
    table = b.input("table", program.spec(program.f32, vocab=5, ch=3))
    ids = b.input("ids", program.spec(program.i32, b=2, t=2))
    hidden = program.embedding(table, ids, "vocab").tanh() + b.constant([0.5, -1.0, 2.0], ["ch"])
    (hidden,) = b.scan(2, [hidden], lambda _, carries: carries[0] * 0.5 + 1)
    logits = hidden.contract(table, "ch") + b.iota(program.spec(program.f32, b=2), "b")
    logits = (logits > 0).select(logits, 0.25).transpose("vocab", "b", "t")
    counts = b.full(program.spec(program.f32, vocab=5), 0).scatter_add(ids, hidden.max("ch"), "vocab")
    return b.finish({"loss": program.sparse_cross_entropy_mean(logits, ids, "vocab"), "counts": counts})


CLASSIFIER_INPUTS = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3), np.int32([[0, 4], [2, 2]])
