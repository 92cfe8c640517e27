import numpy as np
import pytest
from expressions import check_expression, check_expression_error, table
from oracle import assert_close, x64

import cotan
import cotan.numpy as jnp

INDEXING = """
    x[5], x[-5], x[k * 9], x[-9 * k, 1], x[far], x[:, far], x[far, i], x[-k], x[np.uint8(2)], w[None][0], w[...], w[()]
    x[[0, 1],], x[[], :], x[(0, 1), (1, 2)], x[True], x[False, 0], x[np.array(True), i], e[:, i], e[i[:0]], x[k, None]
    t[k, k.astype("int8"), 1:], t[k.astype(int), k], t.at[k.astype(int), 1, k].set(0), t.at[i.astype(int), 1:, i].add(1)
    x[i.astype("int8")], x[abs(far).astype("uint32")], x[far.astype("uint8"), i], x[:, jnp.array(1)], x[np.int64(1) :]
    x.at[5].get(mode="fill"), x.at[far].get(mode="fill", fill_value=3), n.at[k * 2, ::2].get(mode="drop")
    b.at[far].get(mode="fill"), x.at[far].get(fill_value=3), x.at[far, 1].get(mode="clip")
    [x.at[q].get(mode=m, wrap_negative_indices=False) for q in (-1, -k, i) for m in ("clip", "fill")]
    [x.at[q].set(7, mode=m) for q in (5, -4, 5 * k, far) for m in (None, "clip")]
    [x.at[q].add(7, mode=m, wrap_negative_indices=False) for q in (-1, -k, i) for m in ("clip", "drop")]
    [getattr(v.at[i], name)(v[1:]) for name in "add subtract multiply divide min max".split()], abs(v).at[i].power(w)
    [getattr(x.at[1:, 2], name)(v[:2]) for name in "set add subtract mul divide min max".split()], n.at[0].divide(2)
    v.at[i].apply(jnp.sin), x.at[::2, 1:].apply(lambda p: p * 2), x.at[9].apply(jnp.exp), x.at[:0].apply(jnp.exp)
    w[None].at[0].set(v[0]), w[None].at[k].add(2), w.at[()].add(1)
    w.at[...].set(v[0]), w.at[None].add(1), w.at[True].set(3)
    x.at[0].set([1, 2, 3, 4]), n.astype("uint8").at[0].set(-1), b.at[i].set(False), b.at[i].max(True), z.at[k].add(1j)
    x.at[:].set(0), x.at[i[:0]].set(1), e.at[:, 0].set(1), x.at[1:].set(x[:-1]), x.at[i].set(n[0, 0])
    v[jax.ds(k, 2)], v[jax.ds(4, 2)], v[jax.ds(-2, 2)], v[jax.ds(k, 2, 2)], x[i, jax.ds(k, 2, 2)], v[jax.ds(3)]
    [v.at[jax.ds(q, 2)].set(9, mode=m) for q in (k, 4 * k) for m in (None, "clip")], v.at[jax.ds(4, 2)].get(mode="fill")
    x.at[i, jax.ds(k, 2)].add(1)
    jnp.take(x, far * 2), jnp.take(x, n, 1), jnp.take(n, 7), [jnp.take(x, far, 0, mode=m) for m in ("clip", "wrap")]
    jnp.take(x, k, -1), jnp.take(v, far, fill_value=0), jnp.take(e, i[:0], 0), jnp.take(e, i, 1), v.take(b)
    jnp.take_along_axis(x, i[None], 0), jnp.take_along_axis(x, far[:3, None], 1), jnp.take_along_axis(x, far, None)
    jnp.take_along_axis(t, n[:, :, None], 1, "clip"), jnp.take_along_axis(x[:1], n)
    jnp.take_along_axis(t[:, :1], n[..., None], 2)
    jnp.take_along_axis(v, far, 0, fill_value=2, wrap_negative_indices=False), jnp.take_along_axis(x, i[None, :0], 1)
    [getattr(jax.ops, "segment_" + name)(x.T, i, 4) for name in ("sum", "prod", "max", "min")]
    jax.ops.segment_sum(v[:4], far, 3, mode="clip"), jax.ops.segment_max(i, np.array([0, 0, 3, 1]), 5)
    jax.ops.segment_sum(x.T, i, 3, bucket_size=3), jax.ops.segment_min(far, i, 3, bucket_size=2)
"""


@table(INDEXING)
def test_matches_jax(expression):
    check_expression(expression)


@pytest.mark.slow
@table(INDEXING)
def test_matches_jax_in_64_bits(expression):
    with x64():
        check_expression(expression)


@table("""
    x[[0, 1]]
    x[1.0]
    x[x]
    x["a"]
    x[0, 0, 0]
    x[..., ...]
    x[b]
    x[::0]
    x[1.0:]
    x[i, i[:3]]
    e[0]
    e.at[0].set(1)
    x.at[0].set(v)
    b.at[i].add(True)
    jax.ops.segment_sum(b[:4], i)
    x.at[0].set(x[:1])
    x.at[0].get(mode="unknown")
    x.__setitem__(0, 1)
    jax.jit(lambda q: x[q : q + 1])(1)
    jax.jit(lambda q: v[q])(b)
    jax.jit(lambda q: v.at[q].set(0))(b)
    jnp.take(v, [1])
    jnp.take(v, v)
    jnp.take(v, 1, mode="raise")
    jnp.take(e, i, 0)
    jnp.take_along_axis(x, i, 0)
    jnp.take_along_axis(x, x, 0)
    jax.jit(jax.ops.segment_sum)(i, i)
""")
def test_errors_match_jax(expression):
    check_expression_error(expression)


def random_index(random, shape):
    """An index that NumPy accepts for `shape`, with entries of every kind."""
    block = [(), (3,), (2, 3)][random.integers(3)]
    mask_left = not block
    entries = []
    for size in shape:
        kind = random.integers(6)
        if kind == 0:
            entries.append(int(random.integers(-size, size)))
        elif kind in (1, 2) and (block or not mask_left or kind == 1):
            entries.append(np.asarray(random.integers(-size, size, block[random.integers(2) :]), np.int32))
        elif kind == 2:
            entries.append(random.random(size) < 0.6)
            mask_left = False
        else:
            start, stop = (None if random.random() < 0.6 else int(random.integers(-6, 6)) for _ in range(2))
            entries.append(slice(start, stop, [None, 1, 2, -1, -2, 3][random.integers(6)]))
    start = random.integers(len(entries) + 1)
    if random.random() < 0.4:
        entries[start : start + random.integers(3)] = [Ellipsis]
    else:
        entries = entries[: max(start, len(entries) - 1)]
    for _ in range(random.integers(3)):
        entries.insert(random.integers(len(entries) + 1), None)
    return tuple(entries)


def random_case(seed):
    """An array, an index, values to write there, and `rebuild`, which puts `arrays` or their tracers in the index."""
    random = np.random.default_rng(seed)
    x = random.normal(size=random.integers(1, 6, random.integers(1, 5))).astype(np.float32)
    index = random_index(random, x.shape)
    slots = [position for position, entry in enumerate(index) if getattr(entry, "dtype", None) == np.int32]

    def rebuild(arrays):
        return tuple(dict(zip(slots, arrays)).get(position, entry) for position, entry in enumerate(index))

    return x, index, random.normal(size=x[index].shape).astype(np.float32), [index[slot] for slot in slots], rebuild


@pytest.mark.parametrize(
    "seed", [*range(120), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(120, 1200)]]
)
def test_random_indices_match_numpy(seed):
    x, index, values, arrays, rebuild = random_case(seed)
    assigned, added, gradient = x.copy(), x.copy(), np.zeros_like(x)
    counts = np.zeros(x.size, int)
    np.add.at(counts, np.arange(x.size).reshape(x.shape)[index], 1)
    np.add.at(gradient.reshape(-1), np.arange(x.size).reshape(x.shape)[index], values)
    added += gradient
    # Which of several updates of one element wins is not specified.
    new = values if counts.max() <= 1 else np.float32(7)
    assigned[index] = new

    def everything(x, arrays):
        index = rebuild(arrays)
        pulled_back = cotan.vjp(lambda x: x[index], x)[1](values)[0]
        return x[index], x.at[index].set(new), x.at[index].add(values), pulled_back

    for function in (everything, cotan.jit(everything)):
        results = function(jnp.asarray(x), list(map(jnp.asarray, arrays)))
        for ours, expected in zip(results, (x[index], assigned, added, gradient)):
            assert_close(ours, expected)


@pytest.mark.parametrize("seed", range(2000, 2040))
def test_random_indices_batch(seed):
    x, _, values, arrays, rebuild = random_case(seed)

    def read_and_add(x, arrays):
        return x[rebuild(arrays)], x.at[rebuild(arrays)].add(values)

    examples = [(jnp.asarray(x), arrays), (jnp.asarray(-x), [~array for array in arrays])]
    batch = cotan.tree.map(lambda *parts: jnp.stack(parts, -1), *examples)
    expected = cotan.tree.map(lambda *parts: jnp.stack(parts), *[read_and_add(*example) for example in examples])
    cotan.tree.map(assert_close, cotan.vmap(read_and_add, -1)(*batch), expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: x[1, ::-2, None], {"slice", "squeeze", "rev", "broadcast_in_dim"}),
        (lambda x, i: x[:], set()),
        (lambda x, i: x[i, 1:], {"dynamic_slice", "squeeze"}),
        (lambda x, i: x.at[1:, :2].add(1), {"slice", "add", "broadcast_in_dim", "dynamic_update_slice"}),
    ],
)
def test_simple_indices_need_no_gather_or_scatter(function, expected):
    jaxpr = cotan.make_jaxpr(function)(jnp.ones((3, 4)), 1)
    assert {eqn.primitive.name for eqn in jaxpr.eqns} - {"lt", "add", "select_n"} == expected - {"add"}


def test_narrow_and_wide_indices_do_not_overflow():
    x = jnp.arange(300)
    for get in (lambda i: x[i], cotan.jit(lambda i: x[i])):
        assert get(np.int8([-1, 127])).tolist() == [299, 127]
        assert get(np.uint32([2**32 - 1])).tolist() == [299]
    assert x[np.array([2**32 + 1, -(2**40)])].tolist() == [299, 0]
    assert x[10**30] == 299 and x.at[10**30].set(-1).min() == 0


def test_a_lossy_update_warns():
    with pytest.warns(FutureWarning, match="incompatible types"):
        assert jnp.arange(3).at[2].multiply(1.5).tolist() == [0, 1, 3]


@pytest.fixture
def checking_bounds():
    cotan.config.update("cotan_check_bounds", True)
    yield
    cotan.config.update("cotan_check_bounds", False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[:, i],
        lambda x, i: x[0, jnp.stack([0, i])],
        lambda x, i: x.at[1, i].set(0),
        lambda x, i: x.at[:, i[None]].add(1),
        lambda x, i: jnp.take(x, i, 1),
        lambda x, i: jnp.take_along_axis(x, i[None, None], 1),
        lambda x, i: cotan.grad(lambda x: x[0, i])(x),
        lambda x, i: cotan.vmap(lambda j: x[0, j])(jnp.stack([1, i])),
    ],
)
def test_bounds_are_checked_on_request(function, checking_bounds):
    x = jnp.ones((3, 4))
    for run in (function, cotan.jit(function)):
        run(x, jnp.int32(3)), run(x, jnp.int32(-4))
        for bad in (4, -5):
            with pytest.raises(IndexError, match=rf"(?s)index {bad} .*\(3, 4\).*test_indexing.py:\d+"):
                cotan.block_until_ready(run(x, jnp.int32(bad)))


def test_a_named_mode_is_not_checked(checking_bounds):
    x = jnp.arange(3)
    assert x.at[9].get(mode="clip") == 2 and x.at[9].set(5, mode="drop").tolist() == [0, 1, 2]
    assert cotan.ops.segment_sum(x, jnp.array([-1, 0, 9]), 1).tolist() == [1]
    with pytest.raises(IndexError, match="index 9"):
        cotan.jit(lambda x: x[9])(x)
