"""Code that is compiled once for symbolic sizes gives what the interpreter does at each size."""

import random

import numpy as np
import pytest
import random_programs

import cotan
import cotan.numpy as jnp
from cotan import lax, nn
from cotan._backends.dispatch import executable_for
from cotan._core import config, symbolic
from cotan._core.avals import ShapedArray
from cotan._core.staging import trace_closed
from cotan._core.symbolic.specializing import specialize

a, b, c = map(symbolic.variable, "abc")
VALUES = [(1, 1, 1), (2, 3, 1), (7, 1, 5), (8, 16, 32), (33, 65, 17), (300, 9, 130), (5, 1030, 3)]


def compiled(function, avals):
    return executable_for(trace_closed(lambda *args: cotan.tree.leaves(function(*args)), avals))


def compare(function, executable, args, values, tolerance):
    sized = executable.for_sizes(values)
    with config.interpret(True):
        expected = [np.asarray(x) for x in cotan.tree.leaves(function(*args))]
    if sized is None:
        return False
    for ours, theirs in zip(sized([np.ascontiguousarray(x) for x in args]), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        scale = tolerance * max(1, np.abs(theirs).max(initial=0)) if tolerance else 0
        np.testing.assert_allclose(
            ours.astype(complex), theirs.astype(complex), rtol=0, atol=scale, err_msg=str(values)
        )
    return True


def attention(q, k):
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / 4
    causal = jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    return jnp.einsum("bhts,bshd->bthd", nn.softmax(jnp.where(causal, scores, -1e9)), k).reshape(*q.shape[:2], -1)


def mlp_loss(w, v, x):
    return jnp.mean(nn.logsumexp(jnp.tanh(x @ w) @ v, 1))


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, xs[0], xs)


PROGRAMS = {
    "elementwise": (lambda x, y: jnp.tanh(x) * y + 1, (a, b), (b,)),
    "sums": (lambda x: (x.sum(), x.sum(0), x.sum(1), x.max((0, 2)), x.mean(2)), (a, b, c)),
    "softmax": (lambda x: (nn.softmax(x), nn.softmax(x, 0), nn.standardize(x * 3)), (a, b)),
    "transposes": (lambda x: (x.transpose(2, 0, 1), x.transpose(1, 0, 2) + 1, x.T), (a, b, c)),
    "reshapes": (lambda x: x.transpose(1, 0, 2).reshape(-1, 4).T.reshape(2, -1).sum(0), (a, b, 4)),
    "slices": (lambda x: (x[1:] - x[:-1], x[::-1, ::2], x[-1], x[:, 1::3]), (a + 1, b + 1)),
    "pad and join": (lambda x, y: jnp.pad(jnp.concatenate([x, y, x], 1), ((1, 2), (0, 3))) * 2, (a, b), (a, c)),
    "product": (lambda x, y: (x @ y, y.T @ x.T, x.T @ x), (a, b), (b, c)),
    "product of fixed width": (lambda x, w: (x @ w, x.T @ (x @ w), x @ w[:, 0]), (a, 70), (70, 45)),
    "gradient": (cotan.grad(mlp_loss, (0, 1, 2)), (20, 64), (64, 10), (a, 20)),
    "attention": (cotan.grad(lambda q, k: attention(q, k).var(), (0, 1)), (2, a, 2, 8), (2, c, 2, 8)),
    "gather and scatter": (
        lambda x, i: (
            x[(i * 9).astype(int)],
            x.at[(i * 9).astype(int)].add(1.0),
            jnp.take_along_axis(x, (x * 3).astype(int) % x.shape[1], 1),
        ),
        (a, c),
        (b,),
    ),
    "windows": (lambda x, i: lax.dynamic_update_slice(x, x[:1] * 2, ((i * 5).astype(int), 0)), (a, b), ()),
    "scan": (cotan.grad(lambda w, xs: recurrence(w, xs)[1].sum(), (0, 1)), (8, 8), (a, c, 8)),
    "map": (lambda x: lax.map(lambda row: row / row.size + row.max(), x), (a, b)),
    "branch": (lambda x: lax.cond(x[0, 0] > 0, lambda: x.at[0].set(0.0), lambda: -x), (a, b)),
    "while": (lambda x: cotan.vmap(lambda y: lax.while_loop(lambda z: z < 9, lambda z: 2 * z + 1, abs(y)))(x), (a,)),
    "convolution": (lambda x, w: lax.conv(x, w, (1, 1), "SAME"), (c, 3, a, 6), (10, 3, 3, 3)),
    "sizes as values": (lambda x: x * (x.shape[0] // 3) + jnp.array(x.size % 5), (a, b)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compilation_serves_every_size(name):
    function, *shapes = PROGRAMS[name]
    executable, rng = compiled(function, [ShapedArray(shape, "float32") for shape in shapes]), np.random.default_rng(0)
    for numbers in VALUES:
        values = dict(zip("abc", numbers))
        args = [
            jnp.asarray(rng.normal(size=[symbolic.evaluate(n, values) for n in shape]), "float32") for shape in shapes
        ]
        assert compare(function, executable, args, values, 1e-4)


def test_sizes_that_the_code_cannot_serve_are_refused():
    executable = compiled(lambda x: x[1:] * 2, [ShapedArray((a,), "float32")])
    assert executable.for_sizes({"a": 2}) and not executable.for_sizes({"a": 1})
    executable = compiled(lambda x: (x[:, None, None] * x[:, None] * x).sum(), [ShapedArray((a,), "float32")])
    assert executable.for_sizes({"a": 2**10}) and not any(executable.for_sizes({"a": n}) for n in (2**11, 2**30, 2**40))


def test_a_long_sum_stays_accurate():
    sized = compiled(lambda x: (x.sum(), x.sum(0)), [ShapedArray((a, 2), "float32")]).for_sizes({"a": 5_000_000})
    total, columns = sized([np.full((5_000_000, 2), 0.1, "float32")])
    np.testing.assert_allclose([total, *columns], [1e6, 5e5, 5e5], rtol=2e-5)


def check_batched(seed):
    """A random program, mapped over a symbolic axis."""
    rng = random.Random(seed)
    with cotan.enable_x64(True):
        function, args = random_programs.make(seed)
        if max(x.size for x in args) > 6000:
            return
        axes = [rng.randint(0, x.ndim) for x in args]
        mapped = cotan.vmap(cotan.make_jaxpr(function)(*args), axes)
        avals = [ShapedArray((*x.shape[:n], a, *x.shape[n:]), x.dtype) for x, n in zip(args, axes)]
        executable = compiled(mapped, avals)
        for size in 1, rng.randint(2, 20):
            stacks = [np.stack([np.roll(x, shift) for shift in range(size)], n) for x, n in zip(args, axes)]
            assert compare(mapped, executable, stacks, {"a": size}, 0)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    check_batched(seed)


def check_symbolic(seed):
    rng = random.Random(seed)
    shapes = [[rng.choice([a, a, b, c, 2 * b, a + 1, 1, 3, 8, 20]) for _ in range(rng.randint(0, 2))] for _ in range(2)]
    shapes = [(*shapes[0], a), (b, *shapes[1]), (c,)]

    def steps(*inputs):
        values = list(inputs)
        for _ in range(rng.randint(2, 7)):
            values.append(random_programs.symbolic_step(rng, rng.choice(values[-3:]), values, [a, c, 5]))
        return values[-1], rng.choice(values)

    jaxpr, data = trace_closed(steps, [ShapedArray(shape, "float32") for shape in shapes]), np.random.default_rng(seed)
    arrays = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    for choices in [1, 2], [3, 4, 5, 8], [1, 9, 16, 33], [2, 70, 300]:
        values = {name: rng.choice(choices) for name in "abc"}
        if sum(symbolic.evaluate(var.aval.size, values) for var in arrays) < 2e6:
            concrete = specialize(jaxpr, values)
            args = [data.integers(-3, 4, aval.shape).astype("float32") for aval in concrete.in_avals]
            served = compare(concrete, executable_for(jaxpr), args, values, 0)
            assert served or min(values.values()) < 3  # where some extent is 0


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_along_symbolic_axes(seed):
    check_symbolic(seed)
