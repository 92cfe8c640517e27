import numpy as np
import pytest
from oracle import assert_close, check, check_error

import cotan
import cotan.numpy as jnp


def arrays(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    imaginary = 1j if dtype is np.complex64 else 0
    return [np.asarray(rng.integers(-3, 4, s) + imaginary * rng.integers(-3, 4, s)).astype(dtype) for s in shapes]


PRODUCTS = [
    ("matmul", (3,), (3,)),
    ("matmul", (2, 3), (3,)),
    ("matmul", (3,), (4, 3, 2)),
    ("matmul", (4, 2, 3), (3, 5)),
    ("matmul", (2, 3), (4, 3, 5)),
    ("matmul", (4, 2, 3), (4, 3, 5)),
    ("matmul", (2, 1, 2, 3), (4, 3, 1)),
    ("matmul", (0, 2, 3), (1, 3, 2)),
    ("dot", (), (2, 3)),
    ("dot", (2, 4, 3), (5, 3, 2)),
    ("inner", (2, 3), (4, 3)),
    ("inner", (2, 3), ()),
    ("vdot", (2, 3), (6,)),
    ("vecdot", (2, 1, 3), (4, 3)),
    ("matvec", (2, 4, 3), (3,)),
    ("vecmat", (5, 1, 3), (2, 3, 4)),
    ("tensordot", (4, 2, 3), (2, 3, 5)),
    ("outer", (2, 2), (3,)),
    ("kron", (2, 3), (2, 1, 2)),
    ("kron", (), ()),
    ("cross", (4, 3), (3,)),
    ("cross", (2,), (4, 3)),
    ("cross", (4, 2), (4, 2)),
]


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
@pytest.mark.parametrize(("name", "left", "right"), PRODUCTS)
def test_products(name, left, right, dtype):
    check(lambda m, a, b: getattr(m.numpy, name)(a, b), *arrays(left, right, dtype=dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.tensordot(a, a, ([0, -1], [0, 1])),
        lambda xp, a: xp.tensordot(a, a, (1, 1)),
        lambda xp, a: xp.tensordot(a, a, 0),
        lambda xp, a: xp.vecdot(a, a, axis=0),
        lambda xp, a: xp.cross(a.T, a.T + 1, axis=0),
        lambda xp, a: xp.matmul(a > 0, a.T > 0),
        lambda xp, a: xp.outer(a > 0, a > 0),
        lambda xp, a: xp.dot(a.astype(np.float16), a.T.astype(np.int32)),
        lambda xp, a: xp.dot(a.astype(np.int8), abs(a.T).astype(np.uint8)),
        lambda xp, a: xp.matmul(a.astype(np.int8), a.T.astype(np.int8), preferred_element_type=np.int32),
        lambda xp, a: xp.dot(2, 3.0),
        lambda xp, a: xp.dot(2.0, a.astype(np.float16)),
        lambda xp, a: xp.einsum(a, [0, 1], a, [2, 1], [2, 0]),
        lambda xp, a: xp.einsum(a, [..., 1], a, [..., 1]),
        lambda xp, a: xp.einsum("ij->i", a > 0),
        lambda xp, a: xp.einsum(",ij->ji", 2, a),
        lambda xp, a: xp.einsum("ij,kj,kl->il", a, a, a, optimize=[(1, 2), (0, 1)]),
        lambda xp, a: xp.einsum("ij,kj,kl->il", a, a, a, optimize=False),
    ],
)
def test_options_and_types(function):
    check(lambda m, a: function(m.numpy, a), *arrays((2, 3)))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("ba", [(2, 3)]),
        ("...i->...", [(2, 3, 4)]),
        ("i...->i", [(2, 3, 4)]),
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ij,ij->ij", [(2, 1), (1, 3)]),
        ("ij,jk->ki", [(2, 1), (3, 4)]),
        ("bqhd, bkhd -> bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("a...b,b...->...a", [(2, 5, 1, 3), (3, 4)]),
        ("ij,kl->ik", [(2, 3), (4, 5)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("bi,bj,bij->b", [(2, 3), (2, 4), (2, 3, 4)]),
        ("i,i,i->", [(3,), (1,), (3,)]),
    ],
)
def test_einsum(subscripts, shapes):
    check(lambda m, *xs: m.numpy.einsum(subscripts, *xs), *arrays(*shapes))


def test_einsum_avoids_a_transpose_by_swapping_its_operands():
    program = cotan.make_jaxpr(lambda a, b: jnp.einsum("ij,jk->ki", a, b))(*arrays((2, 3), (3, 4)))
    assert [eqn.primitive.name for eqn in program.eqns] == ["dot_general"]


def test_einsum_path_feeds_einsum():
    xs = arrays((20, 3), (3, 20), (20,))
    path, _ = jnp.einsum_path("ij,jk,k->i", *xs)
    assert path == [(1, 2), (0, 1)]
    assert_close(jnp.einsum("ij,jk,k->i", *xs, optimize=path), xs[0] @ xs[1] @ xs[2])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.matmul(a, a),
        lambda xp, a: xp.matmul(a, 2.0),
        lambda xp, a: xp.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3))),
        lambda xp, a: xp.dot([1.0], a),
        lambda xp, a: xp.vecdot(a, a.T),
        lambda xp, a: xp.matvec(a, a.T),
        lambda xp, a: xp.tensordot(a, a, 3),
        lambda xp, a: xp.cross(np.ones(4), np.ones(4)),
        lambda xp, a: xp.einsum("ij,jk", a, a),
        lambda xp, a: xp.einsum("ij,jk", a),
        lambda xp, a: xp.einsum("ijk", a),
        lambda xp, a: xp.einsum("ij->k", a),
        lambda xp, a: xp.einsum("ij->ii", a),
    ],
)
def test_errors(function):
    check_error(lambda m, a: function(m.numpy, a), *arrays((2, 3)))
