"""More operations on small whole numbers, beside those of `random_programs`. Each has exactly one right answer."""

import math
import random

import numpy as np
import random_programs
from meshes import random_sharding
from random_programs import SIZES, Program, as_type, kind, small, summable

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan.sharding import PartitionSpec as P

OPERATIONS = list(random_programs.OPERATIONS)


def operation(weight):
    def register(function):
        OPERATIONS.extend([function] * weight)
        return function

    return register


class Builder(Program):
    """A program whose nested parts take up to `longest` steps from `menu`."""

    def __init__(self, seed, values, limit, depth=0, *, longest, mesh=None, menu=OPERATIONS):
        super().__init__(seed, values, limit, depth)
        self.longest, self.mesh, self.menu = longest, mesh, menu
        self.read = set()  # the positions of the values that have been used

    def pick(self):
        positions = range(len(self.values))
        position = self.rng.choice(positions[-2:] if self.rng.random() < 0.7 else positions)
        self.read.add(position)
        return self.values[position]

    def shaped(self, shape, dtype):
        x = super().shaped(shape, dtype)
        return small(x) if kind(x) == "u" else x  # negative numbers have wrapped round

    def step(self, function):
        x = self.pick()
        result = function(self, self.rng, x if x.ndim else x[None])
        return [y for y in (result if type(result) is list else [result]) if y.size <= 2 * self.limit]

    def run(self, steps):
        for _ in range(steps):
            self.values += self.step(self.rng.choice(self.menu))
        return self

    def nested(self, seed, values, **changes):
        options = {"longest": self.longest, "menu": self.menu} | changes
        inner = type(self)(seed, [*self.values, *values], self.limit, self.depth + 1, **options)
        return inner.run(random.Random(seed).randint(1, self.longest))


def _real(x):
    return summable(x.real if kind(x) == "c" else x)


def _wide(x):
    """A type in which a long sum is exact at every point on the way."""
    return x.astype("float32") if kind(x) == "f" and x.dtype.itemsize < 4 else summable(x)


@operation(4)
def unary(p, rng, x):
    same = [jnp.copy, lax.optimization_barrier]
    numbers = [*same, lax.neg, lax.square, lambda x: lax.integer_pow(x, 3)]
    ordered = [*numbers, lax.sign, lambda x: lax.clamp(p.shaped((), x.dtype), x, p.shaped(x.shape, x.dtype))]
    bits = [*ordered, lax.bitwise_not, lax.population_count, lax.clz, lambda x: lax.shift_right_arithmetic(x, x)]
    halved = [lambda x, f=f: f(x / 2) for f in (lax.floor, lax.ceil, lax.round, jnp.round)]
    choices = {
        "b": [*same, lax.bitwise_not],
        "c": [*numbers, lax.conj, jnp.imag],
        "f": [*ordered, *halved, lax.abs],
        "i": [*bits, lax.abs],
        "u": bits,
    }
    return small(rng.choice(choices[kind(x)])(x))


@operation(2)
def ramp(p, rng, x):
    """Choices that depend on the position, which the compiler's ranges can often settle."""
    first, second = (lax.broadcasted_iota("int32", x.shape, p.axis(x)) for _ in range(2))
    n = first * rng.randint(-2, 3) + second // rng.randint(1, 5) + rng.randint(-3, 3)
    if rng.random() < 0.3:
        return lax.select_n(n % 3, x, p.shaped(x.shape, x.dtype), p.shaped(x.shape, x.dtype))
    return jnp.where(
        rng.choice([jnp.less, jnp.greater_equal, jnp.equal])(n, rng.randint(0, 9)), x, p.shaped((), x.dtype)
    )


@operation(2)
def pieces(p, rng, x):
    axis, way = p.axis(x), rng.randrange(5)
    if way == 0:
        cut = rng.randint(0, x.shape[axis])
        return list(lax.split(x, (cut, x.shape[axis] - cut), axis))
    if way == 1:
        return list(jnp.unstack(lax.slice_in_dim(x, 0, min(x.shape[axis], 3), axis=axis), axis=axis))
    if way == 2:
        return jnp.stack([x, p.shaped(x.shape, x.dtype)], rng.randint(0, x.ndim))
    return jnp.roll(x, rng.randint(-5, 5), axis) if way == 3 else jnp.repeat(x, 2, axis)


@operation(3)
def total(p, rng, x):
    x, axes = _wide(x), rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    terms = rng.choice([[x], [x], [x * x], [x, x * x], [x * p.shaped(x.shape, x.dtype)]])
    return [small(lax.reduce_sum(y, sorted(axes))) for y in terms]


@operation(2)
def fold(p, rng, x):
    x, axes = _real(x), tuple(sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim))))
    if not x.size:
        return x
    whole = x.astype("int32")
    choices = [
        lambda: lax.reduce_max(x, axes),
        lambda: lax.reduce_min(x, axes),
        lambda: lax.reduce_prod(whole | 1, axes),
        lambda: rng.choice([lax.reduce_and, lax.reduce_or, lax.reduce_xor])(rng.choice([whole, x > -3]), axes),
        lambda: rng.choice([lax.argmax, lax.argmin])(x, axes[0], "int32"),
        lambda: lax.reduce(whole, np.int32(0), lambda a, b: (a + b) & 15, axes) & 15,
    ]
    return small(rng.choice(choices)())


@operation(1)
def statistics(p, rng, x):
    """Several results from one array, as in the analysis of a table. They may share a pass over it, or its tiles."""
    x, results = small(_wide(_real(x))), []
    if not x.size:
        return x
    along = lambda y: rng.choice([None, p.axis(y), p.axis(y)])
    views = [
        lambda: x,
        lambda: x,
        lambda: x.T,
        lambda: jnp.flip(x, p.axis(x)),
        lambda: small(x - small(x.sum(along(x), keepdims=True, dtype=x.dtype))),
        lambda: jnp.where(x == x.max(along(x), keepdims=True), x, 1),
    ]
    summaries = [
        lambda y: small(y.sum(along(y), dtype=y.dtype)),
        lambda y: small((y * y).sum(along(y), dtype=y.dtype)),
        lambda y: rng.choice([jnp.max, jnp.min])(y, along(y)),
        lambda y: rng.choice([jnp.any, jnp.all])(y > rng.randint(-4, 4), along(y)),
        lambda y: small(jnp.argmax(y, along(y)).astype("int32")),
        lambda y: small(jnp.cumsum(y, p.axis(y), y.dtype)),
        lambda y: small(jnp.tensordot(y, y, 2 * [np.argsort(y.shape)[1:].tolist() or [0]])),
        lambda y: y + 1,
    ]
    for _ in range(rng.randint(2, 5)):
        results.append(rng.choice(summaries)(rng.choice(views)()))
    return results


@operation(2)
def ranked(p, rng, x):
    x, axis = _real(x), p.axis(x)
    if not x.size:
        return x
    choices = [
        lambda: [rng.choice([lax.cummax, lax.cummin, lax.cumsum])(_wide(x), axis, rng.random() < 0.5)],
        lambda: [lax.cumprod(x.astype("int32") | 1, axis, rng.random() < 0.5)],
        lambda: lax.top_k(x, rng.randint(1, min(x.shape[-1], 20))),
        lambda: lax.sort((x, p.shaped(x.shape, "int32")), axis, True, rng.randint(1, 2)),
        lambda: [jnp.searchsorted(jnp.sort(p.shaped((9,), x.dtype)), x, rng.choice(["left", "right"]))],
    ]
    return [small(y) for y in rng.choice(choices)()]


@operation(2)
def pool(p, rng, x):
    x, axes = _wide(x.real if kind(x) == "c" else x), rng.sample(range(x.ndim), min(x.ndim, 2))
    if not x.size or kind(x) == "u":
        return x
    each = lambda *choices: [rng.choice(choices) if n in axes else choices[0] for n in range(x.ndim)]
    lowest, highest = (-np.inf, np.inf) if kind(x) == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    start, combine = rng.choice([(0, lax.add), (lowest, lax.max), (highest, lax.min)])
    windows = each(1, 2, 3), each(1, 1, 2, 3), each((0, 0), (1, 1), (0, 2)), each(1, 1, 1, 1, 2), each(1, 1, 1, 2)
    y = lax.reduce_window(x, np.array(start, x.dtype), combine, *windows)
    return small(jnp.where(abs(y.astype("float32")) < 100, y, 0))


@operation(6)
def blocks(p, rng, x):
    """A gather or a scatter of windows, with any dimension numbers."""
    if not x.size:
        return x
    x, axes = _wide(x), rng.sample(range(x.ndim), x.ndim)
    batch = tuple(axes[: x.ndim > 1 and rng.random() < 0.3])
    indexed = tuple(axes[len(batch) :][: rng.randint(1, 2)])
    dropped = tuple(sorted(n for n in indexed if rng.random() < 0.6))
    sizes = [1 if n in batch + dropped else rng.choice([m, rng.randint(1, m)]) for n, m in enumerate(x.shape)]
    outer = [x.shape[n] for n in batch]
    outer.append(min(rng.choice(SIZES), p.limit // math.prod(sizes + outer) + 1))
    at = jnp.stack([p.indices(outer, x.shape[n]) for n in indexed], -1)
    kept = x.ndim - len(batch + dropped)
    numbers = tuple(sorted(rng.sample(range(kept + len(outer)), kept))), dropped, indexed, batch, (0,) * len(batch)
    mode = rng.choice(["clip", "fill"])
    taken = lax.gather(x, at, lax.GatherDimensionNumbers(*numbers), sizes, mode=mode, fill_value=1)
    if rng.random() < 0.5:
        return taken
    others = [lax.scatter_max, lax.scatter_min] * (kind(x) in "iu") + [lax.scatter_mul] * (kind(x) in "iu")
    scatter = rng.choice([lax.scatter_add, lax.scatter_add, lax.scatter_sub, *others])
    return small(scatter(x, at, p.shaped(taken.shape, x.dtype), lax.ScatterDimensionNumbers(*numbers), mode=mode))


@operation(2)
def narrow_product(p, rng, x):
    """Bytes of any value, or 16-bit floats, multiplied into 32-bit totals."""
    k, m, n = (rng.choice([size for size in SIZES if size * size <= 4 * p.limit]) for _ in range(3))
    floats = rng.random() < 0.3

    def operand(free):
        shape = rng.sample([k, free], 2)
        y = p.shaped(shape, "bfloat16") if floats else p.indices(shape, 256).astype(rng.choice(["int8", "uint8"]))
        return y, (shape.index(k),)

    (a, a_axes), (b, b_axes) = operand(m), operand(rng.choice([n, n, 1]))
    wanted = "float32" if floats else "int32"
    return small(lax.dot_general(a, b.astype(a.dtype), ((a_axes, b_axes), ((), ())), preferred_element_type=wanted))


@operation(1)
def convolve_any(p, rng, x):
    if x.dtype.name not in ("float32", "float64"):
        return x
    spatial = "HW"[: rng.randint(1, 2)]
    features, batches = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    inputs, outputs = (rng.choice([1, 3, 8, 17] if p.limit > 1000 else [1, 2]) for _ in range(2))
    image = {"N": batches * rng.randint(1, 2), "C": features * inputs} | {n: rng.randint(3, 9) for n in spatial}
    kernel = {"I": inputs, "O": outputs * features * batches} | {n: rng.randint(1, 3) for n in spatial}
    layouts = tuple("".join(rng.sample(list(names), len(names))) for names in (image, kernel, image))
    a, b = (p.shaped([sizes[n] for n in layout], x.dtype) for sizes, layout in zip((image, kernel), layouts))
    each = lambda *choices: [rng.choice(choices) for _ in spatial]
    windows = each(1, 1, 2), each((0, 2), (1, 1), (2, 0), (-1, 3)), each(1, 1, 2), each(1, 1, 2)
    return small(lax.conv_general_dilated(a, b, *windows, layouts, features, batches))


@operation(2)
def rewrite_rows(p, rng, x):
    """A loop that updates an array from its own rows."""
    if not x.size:
        return x
    x, axis, shift, backward = _wide(x), p.axis(x), rng.randint(-2, 2), rng.random() < 0.5

    def step(n, state):
        y, before = state
        row = lax.dynamic_index_in_dim(y, n + shift, axis)
        new = small((jnp.flip(row) if backward else row) + lax.dynamic_index_in_dim(before, n, axis))
        return lax.dynamic_update_slice_in_dim(y, new, n, axis), y if shift % 2 else before

    return list(lax.fori_loop(0, rng.randint(1, 4), step, (x, p.shaped(x.shape, x.dtype))))


@operation(3)
def wrapped(p, rng, x):
    """Some more steps inside a call, a loop, a map or a `Ref`."""
    if p.depth > 1:
        return x
    seed, way, x = rng.random(), rng.randrange(6), jnp.array(x, x.dtype)
    inner = lambda *args: p.nested(seed, args).values[-1]
    again = lambda y: jnp.array(p.nested(seed, [y]).shaped(y.shape, y.dtype), y.dtype)
    if way < 2:
        return (cotan.checkpoint if way else cotan.jit)(inner)(x)
    if way == 2:
        return lax.map(inner, x[:5])
    if way == 3:
        count = p.indices((), 2)
        return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, again(s[1])), (np.int32(0), x))[1]
    if way == 4:
        size, axes = rng.randint(1, 4), [rng.randint(0, x.ndim), rng.choice([None, 0, 1])]
        other = p.shaped(rng.choice([(3,), x.shape[-1:]]), "float32")
        stacked = lambda y, n: y if n is None else p.shaped((*y.shape[:n], size, *y.shape[n:]), y.dtype)
        return cotan.vmap(inner, axes)(*map(stacked, [x, other], axes))
    return lax.cond(p.indices((), 1) > 0, again, lambda y: y[::-1], x)


@operation(1)
def random_bits(p, rng, x):
    key = cotan.random.fold_in(cotan.random.key(p.indices((), 99)), 3)
    key = cotan.random.wrap_key_data(cotan.random.key_data(cotan.random.split(key, 3)[rng.randrange(3)]))
    return small(cotan.random.bits(key, x.shape, rng.choice(["uint8", "uint16", "uint32"])))


def _collective(rng, x, name, size, portable):
    x = _wide(x.real if kind(x) == "c" else x)
    if portable:  # JAX's all_to_all gives a wrong shape for an operand that is not mapped
        x = x + lax.axis_index(name).astype(x.dtype)
    choices = [
        lambda: rng.choice([lax.psum, lax.pmax, lax.pmin])(x, name) - x,
        lambda: lax.ppermute(x, name, list(enumerate(rng.sample(range(size), size)))),
        lambda: lax.all_gather(x, name, to=rng.choice(["varying", "invarying"]))[rng.randrange(size)] + x,
        lambda: lax.all_to_all(jnp.stack([x + n for n in range(size)]), name, 0, 0)[rng.randrange(size)],
        lambda: lax.psum_scatter(jnp.stack([x + n for n in range(size)]), name),
        lambda: x + lax.axis_index(name).astype(x.dtype),
        lambda: lax.psum(x, name) if name == "lanes" else lax.pcast(lax.psum(x, name), name, to="varying"),
    ]
    return small(rng.choice(choices)())


@operation(1)
def named_axis(p, rng, x):
    """Steps and a collective under `shard_map` if there is a mesh, or else under `vmap`."""
    if p.depth:
        return x
    name, size = rng.choice(p.mesh.shape_tuple) if p.mesh else ("lanes", rng.randint(1, 4))
    seed, axis, steps = rng.random(), p.axis(x), rng.randint(0, p.longest)

    def body(block):
        inner = Builder(seed, [block], p.limit, 1, longest=p.longest).run(steps)
        y = inner.values[-1]
        return _collective(inner.rng, y if y.ndim else y[None], name, size, p.portable)

    x = p.shaped(
        (*x.shape[:axis], size * (x.shape[axis] // size + 1) if p.mesh else size, *x.shape[axis + 1 :]), x.dtype
    )
    if not p.mesh:
        return cotan.vmap(body, axis, axis_name=name)(x) if x.size <= p.limit else x
    specs = {"in_specs": P(*[None] * axis, name), "out_specs": P(name)}
    return cotan.shard_map(body, mesh=p.mesh, **specs, check_vma=rng.random() < 0.5)(x)


def constrain(p, rng, x):
    place = rng.choice([lax.with_sharding_constraint, lax.with_sharding_constraint, cotan.device_put])
    return place(x, random_sharding(rng, p.mesh, x.shape)) if p.mesh else x


def small_tangent(x):
    """The identity, with a custom derivative that keeps tangents small.

    The rule is linear modulo 7, so it does not matter whether it is applied to a sum or to each term.
    """
    identity = cotan.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], small(tangents[0] + 3)))
    return identity(x)


def small_cotangent(x):
    identity = cotan.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (small(cotangent + 3),))
    return identity(x)


# Those whose derivatives are whole numbers, or at a tie of `max`, halves.
_DIFFERENTIABLE = (
    "binary select transpose reshape strided pad concatenate contract window convolve scan ramp pieces total blocks "
    "convolve_any checkpointed branched mapped"
).split()


def checkpointed(p, rng, x):
    seed, policies = rng.random(), cotan.checkpoint_policies
    policy = rng.choice([None, policies.dots_saveable, policies.everything_saveable])
    return x if p.depth > 1 else cotan.checkpoint(lambda y: p.nested(seed, [y]).values[-1], policy=policy)(x)


def branched(p, rng, x):
    branch = lambda seed: lambda y: p.nested(seed, [y]).shaped(y.shape, y.dtype)
    return x if p.depth > 1 else lax.cond(p.indices((), 1) > 0, branch(rng.random()), branch(rng.random()), x)


def mapped(p, rng, x):
    seed = rng.random()
    return x if p.depth > 1 else cotan.vmap(lambda y: p.nested(seed, [y]).values[-1])(x[:3])


class _Differentiated(Builder):
    """Brings derivatives back into a small range after each step."""

    def __init__(self, *args, tame, **options):
        super().__init__(*args, **options)
        self.tame = tame

    def step(self, function):
        return [self.tame(y) for y in super().step(function)]

    def nested(self, seed, values):
        return super().nested(seed, map(self.tame, values), tame=self.tame)


@operation(5)
def differentiated(p, rng, x):
    """Some more steps under `jvp` or `vjp`."""
    if p.depth > 1 or x.size > 5000:
        return x
    dtype = x.dtype if x.dtype == "float64" else np.dtype("float32")
    args = [as_type(x, dtype), p.shaped(rng.choice([x.shape, x.shape[-1:], (2, 3)]), dtype)]
    seed, forward, steps = rng.random(), rng.random() < 0.35, rng.randint(1, p.longest)
    menu = [globals().get(name) or getattr(random_programs, name) for name in _DIFFERENTIABLE]
    options = {"longest": min(p.longest, 2), "menu": menu, "tame": small_tangent if forward else small_cotangent}

    def function(*args):
        return _Differentiated(seed, args, min(p.limit, 5000), max(p.depth, 1), **options).run(steps).values[-1]

    if forward:
        results = cotan.jvp(function, args, [p.shaped(y.shape, dtype) for y in args])
    else:
        y, pull_back = cotan.vjp(function, *args)
        results = pull_back(p.shaped(y.shape, y.dtype))
    return [small(jnp.floor(small(y) * 1024)) for y in results]  # whole again after any halving
