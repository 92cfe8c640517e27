import jax
import numpy as np
import pytest
from expressions import ARRAYS, check_expression, check_expression_error, table
from oracle import assert_close, x64

import cotan
import cotan.numpy as jnp

MANIPULATION = """
    jnp.reshape(t, (4, -1)), t.reshape(6, 4, order="F"), t.reshape(-1), jnp.reshape(w, 1), e.reshape(3, -1)
    t.ravel("F"), t.flatten(), t.T, t.mT, t.transpose(1, 0, 2), t.transpose((2, 0, 1)), jnp.permute_dims(x, (1, 0))
    t.swapaxes(0, -1), jnp.moveaxis(t, (0, 1), (-1, 0)), jnp.rollaxis(t, 2)
    jnp.rollaxis(t, 0, -1), jnp.rollaxis(t, 0, 3)
    jnp.expand_dims(x, (0, -1)), x[None, :, None].squeeze(), jnp.squeeze(x[None, :, None], -2)
    jnp.atleast_1d(w), jnp.atleast_2d(w, v, t), jnp.atleast_3d(w, v, x)
    jnp.broadcast_to(v, (2, 5)), jnp.broadcast_to(w, 3), jnp.broadcast_arrays(w, v, n[:, :1])
    jnp.flip(t), jnp.flip(t, (0, -1)), jnp.fliplr(t), jnp.flipud(v), [jnp.rot90(t, q, (2, 1)) for q in range(-1, 3)]
    jnp.roll(t, 5), jnp.roll(t, (1, -2), (0, 2)), jnp.roll(v, (1, 2)), jnp.roll(t, -7 * k, 1), jnp.roll(e, 1, 0)
    jnp.roll(t, i[:2], -1), jnp.roll(t, 1, (0, 1))
    jnp.concatenate([v, i]), jnp.concatenate([x, x], -1, int), jnp.concatenate([x, w], None), jnp.concat([e, n])
    jnp.concatenate(t), jnp.concatenate(t, 1), jnp.concatenate(t, None), jnp.append(x, w), jnp.append(x, x, 1)
    jnp.stack([1, w]), jnp.stack([x, x], -1), jnp.stack(t, 1), jnp.stack([v], dtype=int), jnp.unstack(t, axis=1)
    jnp.vstack([v, v]), jnp.hstack([w, v]), jnp.hstack([x, x]), jnp.dstack([v, v]), jnp.column_stack([x, v[:3]])
    jnp.vstack(x), jnp.hstack(t), jnp.dstack(t), jnp.column_stack(x), jnp.hstack(v)
    jnp.block([[x, x], [x[:1], x[:1]]]), jnp.block([w, v]), jnp.block([[[v]]]), jnp.block(w)
    jnp.split(t, 2, -1), jnp.split(v, [1, 1, 4]), jnp.split(v, np.array([2]))
    jnp.array_split(v, 3), jnp.array_split(v, 7)
    jnp.vsplit(t, 2), jnp.hsplit(t, 3), jnp.hsplit(v, [2]), jnp.dsplit(t, [3])
    jnp.tile(x, 2), jnp.tile(v, (2, 1, 2)), jnp.tile(w, 3), jnp.tile(x, (0, 2))
    jnp.repeat(x, 2), x.repeat(3, 0), jnp.repeat(x, np.array([1, 0, 2]), 0), jnp.repeat(w, 2), jnp.repeat(v, 0)
    jnp.repeat(v[:4], abs(i), total_repeat_length=9), jnp.repeat(x, abs(i), 1, total_repeat_length=3)
    jnp.repeat(v[:3], abs(i[1:])[::-1], total_repeat_length=5), jnp.repeat(v, k, total_repeat_length=5)
    jnp.where(b, v, 0), jnp.where(b, 1, w), jnp.where(x, i, t), jnp.where(True, n, 2.0), jnp.where(b[:, None], 1, i)
    jnp.tril(t), jnp.triu(x, 1), jnp.tril(n, -1), jnp.triu(x > 0), jnp.triu(e)
    jnp.diag(v), jnp.diag(i, -2), jnp.diag(x, 1), jnp.diagflat(n, 1), [jnp.diagonal(x, q) for q in range(-4, 6)]
    t.diagonal(1, 2, 0), jnp.trace(x), t.trace(-1, 1, 2), jnp.trace(n.astype("int8")), jnp.trace(x, k), jnp.trace(x > 0)
    jnp.diag_indices(2, 3), jnp.diag_indices_from(x[:, :3]), jnp.tril_indices(3, 1, 4), jnp.triu_indices(3, 1)
    jnp.tril_indices_from(x, -1), jnp.triu_indices_from(x), jnp.mask_indices(3, jnp.triu, 1, size=3)
    jnp.pad(x, 1), jnp.pad(n, (1, 2), constant_values=w), jnp.pad(x, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4)))
    jnp.pad(v, 2, "empty"), jnp.pad(w, 1), jnp.pad(e, 1), jnp.pad(v, 3, "linear_ramp", end_values=(2.5, 1))
    jnp.pad(x, 1, lambda line, widths, axis, options: line.at[0].set(options["mark"] + axis), mark=5)
    jnp.delete(x, 1), jnp.delete(x, -1, 1), jnp.delete(x, slice(None, None, 2), 1), jnp.delete(v, np.array([0, -1, 0]))
    jnp.delete(v, np.arange(5) > 2), jnp.delete(v, i[:3], assume_unique_indices=True), jnp.delete(v, slice(3, 1))
    jnp.insert(x, 1, w), jnp.insert(x, k, v[:3], 1), jnp.insert(v, i, i), jnp.insert(v, far, 0)
    jnp.insert(x, slice(0, 2), 7, 0), jnp.insert(x, i[:1], x, 0), jnp.insert(n, 1, 2.5, 0)
    jnp.resize(v, (2, 7)), jnp.resize(x, 3), jnp.resize(e, 2), jnp.resize(v, 0)
    jnp.put(x, i[:3], v[:2], inplace=False), [jnp.put(v, far, 9, m, inplace=False) for m in (None, "clip", "wrap")]
    jnp.put_along_axis(x, i[None], 0, 0, False), jnp.put_along_axis(x, i[:3], v[:3], None, False)
    jnp.place(x, x > 0, v[:2], inplace=False), jnp.fill_diagonal(x, v[:2], inplace=False)
    jnp.fill_diagonal(x.T, 0, inplace=False), jnp.fill_diagonal(t[:, :2, :2], w, inplace=False)
    jnp.choose(i, [x, 1, w], mode="clip"), jnp.choose(far, t[0], mode="wrap"), jnp.choose(np.array([1, 0]), n.T)
    jnp.compress(np.array([1, 0, 1]), x, 1), x.compress(b[:3], 0, size=3, fill_value=7), jnp.extract(x > 0, x, size=4)
    jnp.ix_(i, far), jnp.unravel_index(far * 3, (3, 4)), jnp.unravel_index(5, (3, 4)), jnp.unravel_index(i, 3)
    [jnp.ravel_multi_index((i, far), (3, 4), m, o) for m, o in (("clip", "C"), ("wrap", "F"), ("ignore", "C"))]
    jnp.ravel_multi_index((1, np.arange(3)), (3, 4))
    x.view("int32"), x.view("uint8"), x.view("complex64")
    z.view("float32"), b.view("int8"), n.view("int16").view("float32")
    k.view("float32"), b.view("uint8").view(bool), n.byteswap(), z.real, z.imag, z.conj(), x.clip(0, 1), x.round(1)
    t.sum(1), t.max((0, 2), keepdims=True), x.argmin(0), x.mean(), x.std(ddof=1), x.cumsum(1), x.dot(x.T), b.any()
    v.sort(), v.argsort(), v.sort().searchsorted(w), b.nonzero(size=3), v.take(i), list(x), list(reversed(v))
"""


@table(MANIPULATION)
def test_matches_jax(expression):
    check_expression(expression)


@pytest.mark.slow
@table(MANIPULATION)
def test_matches_jax_in_64_bits(expression):
    with x64():
        check_expression(expression)


@table("""
    x.reshape(5, -1)
    x.reshape(-1, -1)
    x.reshape(-3, -4)
    x.reshape(12, order="A")
    jnp.reshape([1], 1)
    x.transpose(0)
    x.squeeze(0)
    x.swapaxes(0, 5)
    v.mT
    jnp.moveaxis(x, 0, 5)
    jnp.expand_dims(x, (0, 0))
    jnp.broadcast_to(x, 4)
    jnp.broadcast_shapes((2,), (3,))
    jnp.concatenate([])
    jnp.concatenate([w, w])
    jnp.concatenate([x, v])
    jnp.concatenate([x, x.T])
    jnp.concatenate([[1], [2]])
    jnp.stack([x, v])
    jnp.split(v, 2)
    jnp.block([[x], x])
    jnp.where(b, 1)
    jnp.where(b, x, 0)
    jnp.tril(v)
    jnp.diag(t)
    jnp.pad(v, -1)
    jnp.pad(v, 1.0)
    jnp.pad(v, (1, 2, 3))
    jnp.pad(v, 1, "unknown")
    jnp.pad(v, 1, "edge", constant_values=1)
    jnp.pad(e, 1, "wrap")
    jnp.delete(v, 7)
    jnp.delete(v, far)
    jnp.insert(v, 1.0, 1)
    jnp.put(v, 1, 1)
    jnp.choose(far, [1, 2])
    jnp.ravel_multi_index((1, 5), (3, 4))
    jax.jit(jnp.repeat)(v, 2)
    jax.jit(jnp.split)(v, 1)
    jax.jit(jnp.pad)(v, 1)
    jax.jit(lambda p: p.reshape(p[0]))(i)
    jax.jit(lambda p: p.item())(w)
    jax.jit(lambda p: p.tolist())(v)
    x.item()
    iter(w)
    x.flat
    n.view("complex64")
""")
def test_errors_match_jax(expression):
    check_expression_error(expression)


@pytest.mark.parametrize(
    ("mode", "options"),
    [(mode, {}) for mode in "edge wrap reflect symmetric linear_ramp maximum minimum mean median".split()]
    + [(mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")]
    + [("mean", {"stat_length": ((1, 2), (9, 3))}), ("linear_ramp", {"end_values": (3, -2)})],
)
def test_pad_modes_match_numpy(mode, options):
    for x in (ARRAYS["x"], ARRAYS["n"], ARRAYS["x"][:1]):
        for width in (1, ((0, 2), (11, 17))):
            assert_close(jnp.pad(x, width, mode, **options), np.pad(x, width, mode, **options))
    assert_close(cotan.jit(lambda x: jnp.pad(x, width, mode, **options))(x), np.pad(x, width, mode, **options))


@table("""
    np.split(v, [3, 1]) + np.split(v, [-2, 9])
    [np.trim_zeros(np.pad(v, 2), trim) for trim in ("fb", "f", "b")] + [np.trim_zeros(v * 0), np.trim_zeros(v * 0, "b")]
    np.ix_(b, i)
    [np.pad(x, {-1: (1, 2)})]
""")
def test_goes_beyond_jax_as_numpy_does(expression):
    ours, expected = (eval(expression, ARRAYS | {"np": module}) for module in (jnp, np))
    assert [x.tolist() for x in ours] == [x.tolist() for x in expected]


def test_fill_diagonal_wraps_as_numpy_does():
    tall = np.zeros((7, 3), np.float32)
    filled = jnp.fill_diagonal(tall, 4, wrap=True, inplace=False)
    np.fill_diagonal(tall, 4, wrap=True)
    assert_close(filled, tall)


def test_python_values():
    x = jnp.asarray(ARRAYS["n"])
    assert (x.item(4), x.item(1, 2), x[0, 0].item(), x.tolist()) == (9, -4, 5, ARRAYS["n"].tolist())
    assert (x.itemsize, x.nbytes, x.tobytes("F")) == (4, 24, ARRAYS["n"].tobytes("F"))
    assert (jnp.shape(x), jnp.ndim(2.0), jnp.size(x), jnp.size(x, -1)) == ((2, 3), 0, 6, 3)
    assert 7 in x[0] and 8 not in x[0]


@table("""
    jnp.stack([keys, keys]).reshape(-1)[::2]
    jnp.where(np.arange(3) > 0, keys, keys[0])
    jnp.array([keys[1], keys[0]])
    jnp.roll(keys, 1).at[np.array([2])].set(keys[0]).at[0].set(keys[1])
    jnp.tile(keys, (2, 1)).T[np.array([2, 0])]
    jnp.concatenate([keys, jnp.zeros_like(keys)])
    jnp.repeat(jnp.stack(list(keys)), 2)
""")
def test_keys_move_like_numbers(expression):
    def bits(library):
        keys = library.random.split(library.random.key(0), 3)
        return library.random.key_data(eval(expression, {"jnp": library.numpy, "np": np, "keys": keys}))

    assert_close(bits(cotan), bits(jax))
    assert_close(cotan.jit(lambda: bits(cotan))(), bits(jax))
