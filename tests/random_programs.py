"""Seeded random programs. Every value is a small whole number, so any order of rounding gives exactly one answer."""

import math
import random

import numpy as np

import cotan
import cotan.numpy as jnp
from cotan import lax

COMMON = ["float32"] * 8 + ["int32"] * 3 + ["float64"] * 2
RARE = "bool int8 uint8 int16 uint16 uint32 int64 uint64 float16 bfloat16 complex64 complex128 float8_e4m3fn".split()
SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 128, 200, 256, 515, 1024]
OPERATIONS = []


def operation(weight):
    def register(function):
        OPERATIONS.extend([function] * weight)
        return function

    return register


def kind(x):
    return "f" if jnp.issubdtype(x.dtype, jnp.floating) else np.dtype(x.dtype).kind


def as_type(x, dtype):
    x = x.real if kind(x) == "c" and np.dtype(dtype).kind != "c" else x
    if kind(x) == "u" and np.dtype(dtype).kind not in "biu":
        x = small(x)  # it may be a negative number that has wrapped round, which a float would not hold exactly
    return lax.convert_element_type(x, dtype)


def small(x):
    """Brings values back into a small range."""
    if kind(x) == "c":
        return lax.complex(small(x.real), small(x.imag))
    if kind(x) == "f":
        wide = x.astype("float64" if x.dtype == "float64" else "float32")
        return (wide - 7 * jnp.floor(wide / 7) - 3).astype(x.dtype)
    return x if kind(x) == "b" else lax.rem(x, jnp.array(7, x.dtype))


def summable(x):
    return x.astype("int32") if kind(x) == "b" else x.astype("float32") if x.dtype.name.startswith("float8") else x


class Program:
    def __init__(self, seed, values, limit, depth=0):
        self.rng, self.values, self.limit, self.depth = random.Random(seed), list(values), limit, depth

    def pick(self):
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.7 else self.values)

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def shaped(self, shape, dtype):
        """Some earlier value, made to have this type."""
        matching = [x for x in self.values if x.shape == tuple(shape)]
        x = self.rng.choice(matching) if matching and self.rng.random() < 0.7 else self.pick()
        if x.shape == tuple(shape):
            return as_type(x, dtype)
        inner = [n if self.rng.random() < 0.75 else 1 for n in shape]
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.3 else range(len(shape))
        size = math.prod(inner)
        flat = as_type(x if x.size else jnp.arange(5), dtype).reshape(-1)
        flat = jnp.tile(flat, -(-size // flat.size))[:size]
        return jnp.broadcast_to(flat.reshape([inner[n] for n in order]).transpose(np.argsort(order).tolist()), shape)

    def indices(self, shape, size):
        ramp = jnp.arange(math.prod(shape), dtype="int32").reshape(shape) * self.rng.randrange(1, 9)
        return (self.shaped(shape, "int32") + ramp) % (size + 3) - 1

    def run(self, steps):
        for _ in range(steps):
            x = self.pick()
            result = self.rng.choice(OPERATIONS)(self, self.rng, x if x.ndim else x[None])
            self.values += [y for y in (result if type(result) is list else [result]) if y.size <= 2 * self.limit]
        return self

    def nested(self, seed, values):
        return Program(seed, self.values + list(values), self.limit, self.depth + 1).run(
            random.Random(seed).randint(1, 4)
        )


@operation(8)
def binary(p, rng, x):
    y = p.shaped(x.shape, x.dtype)
    names = {"b": "bitwise_and bitwise_or bitwise_xor max", "c": "add sub mul", "f": "add sub mul max min"}
    name = rng.choice(
        names.get(kind(x), "add sub mul max min div rem bitwise_xor shift_left shift_right_logical").split()
    )
    return small(getattr(lax, name)(x, y))


@operation(2)
def select(p, rng, x):
    left, right = (p.shaped(x.shape, "float32") for _ in range(2))
    return lax.select(rng.choice([lax.lt, lax.ge, lax.eq, lax.ne])(left, right), x, p.shaped(x.shape, x.dtype))


@operation(2)
def convert(p, rng, x):
    return small(as_type(x, rng.choice(COMMON + RARE)) if kind(x) != "u" else as_type(x, "float32"))


@operation(3)
def transpose(p, rng, x):
    return x.transpose(rng.sample(range(x.ndim), x.ndim))


@operation(3)
def reshape(p, rng, x):
    shape, rest = [], x.size
    while rest > 1 and len(shape) < 3 and rng.random() < 0.75:
        shape.append(rng.choice([n for n in range(1, min(rest, 130) + 1) if rest % n == 0]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


@operation(3)
def strided(p, rng, x):
    def part(n):
        start, stop = sorted([rng.randint(0, n // 2), rng.randint(n // 2, n)])
        return rng.choice(
            [slice(None), slice(start, stop), slice(start, None, rng.randint(2, 9)), slice(None, None, -1)]
        )

    return x[tuple(map(part, x.shape))]


@operation(2)
def pad(p, rng, x):
    config = [(rng.randint(-(n > 2), 3), rng.randint(-(n > 2), 2), int(rng.random() < 0.1)) for n in x.shape]
    return lax.pad(x, p.shaped((), x.dtype), [c if rng.random() < 0.6 else (0, 0, 0) for c in config])


@operation(2)
def concatenate(p, rng, x):
    axis = p.axis(x)
    shapes = [
        (*x.shape[:axis], rng.choice([x.shape[axis], 1, 3]), *x.shape[axis + 1 :]) for _ in range(rng.randint(1, 2))
    ]
    return lax.concatenate([x, *(p.shaped(shape, x.dtype) for shape in shapes)], axis)


@operation(6)
def reduce(p, rng, x):
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, min(x.ndim, 2))))
    x = summable(x)
    function = rng.choice([jnp.sum, jnp.sum, jnp.max, jnp.min]) if x.size and kind(x) != "c" else jnp.sum
    reduced = small(function(x, axes, keepdims=True).astype(x.dtype))
    return small(x - reduced) if rng.random() < 0.6 else reduced.squeeze(axes)


@operation(5)
def contract(p, rng, x):
    x, axes = summable(x), rng.sample(range(x.ndim), x.ndim)
    batch = axes[: rng.randint(0, 1) * (x.ndim > 1)]
    summed = axes[len(batch) :][: rng.randint(1, 2)]
    shared = [x.shape[n] for n in batch + summed]
    room = p.limit // max(math.prod(shared), x.size // max(math.prod(x.shape[n] for n in summed), 1), 1)
    shape = shared + [rng.choice([n for n in SIZES if n <= room] or [1])] * (rng.random() < 0.85)
    order = rng.sample(range(len(shape)), len(shape))
    y = p.shaped([shape[n] for n in order], x.dtype)
    theirs = [order.index(n) for n in range(len(shared))]
    return small(lax.dot_general(x, y, ((summed, theirs[len(batch) :]), (batch, theirs[: len(batch)]))))


@operation(3)
def window(p, rng, x):
    sizes = [rng.choice([n, min(n, 1), rng.randint(0, n)]) for n in x.shape]
    starts = [p.indices((), n) for n in x.shape]
    if rng.random() < 0.4:
        return lax.dynamic_slice(x, starts, sizes)
    overlapping = lax.dynamic_slice(x, starts[::-1], sizes)
    return lax.dynamic_update_slice(x, overlapping if rng.random() < 0.4 else p.shaped(sizes, x.dtype), starts)


@operation(4)
def index(p, rng, x):
    if not x.size:
        return x
    axis, mode = p.axis(x), rng.choice(["clip", "fill"])
    count = min(rng.choice(SIZES), p.limit * x.shape[axis] // x.size + 1)
    where = (slice(None),) * axis + (p.indices((count,), x.shape[axis]),)
    taken = x.at[where].get(mode=mode, fill_value=1 if mode == "fill" else None)
    if rng.random() < 0.4:
        return taken
    x = summable(x)
    method = rng.choice(["set", "add", "add"] + ["max"] * (kind(x) != "c") if x.dtype.itemsize > 2 else ["set"])
    return small(getattr(x.at[where], method)(p.shaped(taken.shape, x.dtype), mode=mode))


@operation(2)
def convolve(p, rng, x):
    if x.ndim < 3 or not x.size or x.dtype.name not in ("float32", "float64", "int32"):
        return x
    spatial, groups = x.ndim - 2, rng.choice([1, 1, x.shape[1]]) if x.shape[1] < 40 else 1
    window = [rng.randint(1, min(n, 3)) for n in x.shape[2:]]
    w = p.shaped((groups * rng.choice([1, 2, 9] if groups > 1 else [1, 5, 20]), x.shape[1] // groups, *window), x.dtype)
    strides, dilation = ([rng.choice([1, 1, 2]) for _ in range(spatial)] for _ in range(2))
    padding = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(spatial)]
    return small(lax.conv_general_dilated(x, w, strides, padding, dilation, feature_group_count=groups))


@operation(2)
def transformed(p, rng, x):
    """Some more steps, under `vmap` or pulled back through `vjp`."""
    if p.depth > 1:
        return x
    seed = rng.random()
    if rng.random() < 0.5:
        axis = p.axis(x)
        return cotan.vmap(lambda row: p.nested(seed, [row]).pick(), axis)(
            lax.slice_in_dim(x, 0, min(x.shape[axis], 5), axis=axis)
        )
    if x.dtype.name not in ("float32", "float64"):
        return x
    linear = [transpose, reshape, strided, pad, concatenate, window]

    def moved(x):
        inner = Program(seed, p.values, p.limit, p.depth + 1)
        for _ in range(3):
            x = inner.rng.choice(linear)(inner, inner.rng, x)
        return x

    y, pull_back = cotan.vjp(moved, x)
    return small(pull_back(p.shaped(y.shape, y.dtype))[0])


@operation(1)
def ordered(p, rng, x):
    if kind(x) == "c" or not x.size:
        return x
    x = summable(x)
    return small(rng.choice([jnp.cumsum, jnp.argmax, jnp.sort, jnp.argsort])(x, axis=p.axis(x)))


@operation(3)
def scan(p, rng, x):
    if p.depth > 1:
        return x
    seed, carry = rng.random(), [p.pick() for _ in range(rng.randint(0, 3))]

    def body(carry, row):
        inner = p.nested(seed, [*carry, row])
        y = inner.pick()
        return [inner.shaped(c.shape, c.dtype) for c in carry], y if y.size * 9 <= p.limit else y.reshape(-1)[:40]

    carry, ys = lax.scan(body, [jnp.array(c, c.dtype) for c in carry], x[:9], reverse=rng.random() < 0.3)
    return [*carry, ys]


@operation(2)
def branch_or_repeat(p, rng, x):
    if p.depth > 1:
        return x
    state, seeds = [jnp.array(y, y.dtype) for y in (x, p.pick())], [rng.random(), rng.random()]

    def step(seed, values):
        inner = p.nested(seed, values)
        return [jnp.array(inner.shaped(y.shape, y.dtype), y.dtype) for y in values]

    count = p.indices((), 3)
    if rng.random() < 0.5:
        return lax.fori_loop(0, count, lambda _, values: step(seeds[0], values), state)
    return lax.switch(count, [lambda v: step(seeds[0], v), lambda v: v, lambda v: step(seeds[1], v)], state)


def symbolic_step(rng, x, values, lengths):
    """One operation on whole numbers, which may work along symbolic axes. `lengths` are for index arrays."""
    axis, kind = rng.randrange(x.ndim), rng.randrange(14)
    size, before = x.shape[axis], (slice(None),) * axis
    ramp = jnp.arange(rng.choice(lengths)) * 3 - 1
    if kind == 0:
        return x.transpose(rng.sample(range(x.ndim), x.ndim))
    if kind == 1:
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]) if rng.random() < 0.5 else x.reshape(x.shape[::-1])
    if kind == 2:
        return x[(*before, rng.choice([slice(None, None, -1), slice(None, None, 2), slice(-2, None), slice(3)]))]
    if kind == 3:
        config = [(rng.randint(0, 2), rng.randint(0, 2), int(rng.random() < 0.2)) for _ in x.shape]
        return lax.pad(x, np.float32(1), [each if rng.random() < 0.5 else (0, 0, 0) for each in config])
    if kind == 4:
        return jnp.concatenate([x, x[(*before, slice(1))] + 1, -x], axis)[(*before, slice(1, None))]
    if kind in (5, 6):
        reduced = rng.choice([jnp.sum, jnp.max])(x, axis, keepdims=True)
        return small(x - reduced if kind == 5 else reduced)
    if kind in (7, 8):
        y, other = rng.choice([(y, n) for y in [*values, x] for n in range(y.ndim) if y.shape[n] == size])
        return small(jnp.tensordot(x, y, (axis, other)))[None] if x.ndim + y.ndim < 6 else x
    if kind == 9:
        return jnp.take(x, ramp, axis, mode="clip")
    if kind == 10:
        return small(x.at[(*before, ramp)].add(jnp.take(x, ramp, axis, mode="clip")))
    if kind == 11:
        return small(rng.choice([jnp.cumsum, jnp.sort])(x, axis))
    if kind == 12:
        return lax.scan(lambda total, row: (small(total + row),) * 2, x[0], x, reverse=rng.random() < 0.5)[1]
    return small(x * rng.choice([y for y in [*values, x] if y.shape == x.shape]) + 1)


def whole_numbers(data, shape, dtype):
    """An argument. `data` is a seed or a NumPy generator."""
    dtype = jnp.dtype(dtype)
    values = np.random.default_rng(data).integers(0 if dtype.kind in "ub" else -3, 4, shape)
    return (values + 1j * np.flip(values) if dtype.kind == "c" else values).astype(dtype)


def random_type(rng, limit):
    shape = []
    for _ in range(rng.randint(1, 4)):
        fitting = [n for n in SIZES if n * math.prod(shape) <= limit]
        shape.append(0 if rng.random() < 0.01 else rng.choice(fitting[len(fitting) // 2 * rng.randint(0, 1) :]))
    dtype = rng.choice(COMMON if rng.random() < 0.7 else RARE)
    return tuple(rng.sample(shape, len(shape))), dtype


def make(seed):
    """A function, and its arguments."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    limit = rng.choice([20, 300, 5000, 150_000])
    args = [whole_numbers(data, *random_type(rng, limit)) for _ in range(rng.randint(1, 3))]
    steps = rng.randint(2, 12)

    def function(*inputs):
        program = Program(seed, inputs, limit).run(steps)
        return [program.values[-1], program.pick(), program.pick()]

    return function, args


def check(seed):
    """Compiled code gives exactly what the reference interpreter does."""
    with cotan.enable_x64(True):
        function, args = make(seed)
        program = cotan.make_jaxpr(function)(*args)
        with cotan._core.config.interpret(True):
            expected = [np.asarray(x) for x in program(*args)]
        inputs = [jnp.array(x) for x in args]
        donated = tuple(range(len(args))) if seed % 4 == 0 else ()
        for ours, theirs in zip(cotan.jit(program, donate_argnums=donated)(*inputs), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_array_equal(np.asarray(ours).astype(complex), theirs.astype(complex))
        for given, original in zip(inputs, args):
            assert given.is_deleted() or np.asarray(given).tobytes() == original.tobytes()
