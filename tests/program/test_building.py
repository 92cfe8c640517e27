"""Types, the builder and values with named axes, against NumPy."""

import pickle

import numpy as np
import pytest
import scipy.special
from oracle import assert_close
from stored_programs import CLASSIFIER_INPUTS, classifier

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan import program as cp
from cotan.program import Builder, Dim, ProgramError, Spec, define, f32, i32, spec

RNG = np.random.default_rng(0)
X, Y, Z = (RNG.uniform(0.5, 1.5, shape).astype(np.float32) for shape in ((2, 3), (4, 3), (3, 2, 4)))
IDS = np.int32([[2, 0], [1, 1]])
SPECS = {"x": spec(f32, a=2, b=3), "y": spec(f32, c=4, b=3), "z": spec(f32, b=3, a=2, c=4), "ids": spec(i32, p=2, q=2)}


def built(expression):
    return define("case", SPECS, lambda b, args: eval(expression, vars(cp) | dict(zip(SPECS, args), b=b, lax=lax)))


def scattered():
    total = X.copy()
    np.add.at(total, (slice(None), IDS), 1)
    return total


@pytest.mark.parametrize(
    ("expression", "names", "expected"),
    [
        ("(x == x.max()).select(0, x)", "ab", np.where(X == X.max(), 0, X)),
        ("(True & (x.min() != x)).select(x, 0)", "ab", np.where(X == X.min(), 0, X)),
        ("x + y", "abc", X[:, :, None] + Y.T),
        ("y - x", "cba", Y[:, :, None] - X.T),
        ("z / x", "bac", Z / X.T[:, :, None]),
        ("x * z", "abc", X[:, :, None] * Z.transpose(1, 0, 2)),
        ("2 ** x - 1.5 / x + x.sum()", "ab", 2**X - 1.5 / X + X.sum()),
        ("x.maximum(1).minimum(y.min('c'))", "ab", np.minimum(np.maximum(X, 1), Y.min(0))),
        ("abs(-x).exp().log().sqrt().tanh().sin().cos().tan()", "ab", np.tan(np.cos(np.sin(np.tanh(np.sqrt(X)))))),
        ("z.sum('c', 'b')", "a", Z.sum((0, 2))),
        ("z.max(['a'])", "bc", Z.max(1)),
        ("z.mean('a')", "bc", Z.mean(1)),
        ("(x > y).select(x, 0)", "abc", np.where(X[:, :, None] > Y.T, X[:, :, None], 0)),
        ("ids.eq(1).select(1.0, 2.0)", "pq", np.where(IDS == 1, 1, 2).astype(np.float32)),
        ("x.rename(a='b', b='a')", "ba", X),
        ("x.rename('a', 'r') + x.sum('b')", "rba", X[:, :, None] + X.sum(1)),
        ("y.split('c', u=2, v=2)", "uvb", Y.reshape(2, 2, 3)),
        ("z.merge(['c', 'b'], 'm')", "ma", Z.transpose(2, 0, 1).reshape(12, 2)),
        ("z.transpose('c', 'b', 'a')", "cba", Z.transpose(2, 0, 1)),
        ("x.contract(y, 'b')", "ac", X @ Y.T),
        ("y.contract(z, ['b'])", "ca", np.einsum("cb,bac->ca", Y, Z)),
        ("x.contract(y, [])", "bac", np.einsum("ab,cb->bac", X, Y)),
        ("z.gather(ids, 'b')", "pqac", Z[IDS]),
        ("embedding(y, ids, 'b')", "cpq", Y[:, IDS]),
        ("embedding(y, ids + 1, 'b')", "cpq", np.pad(Y, [(0, 0), (0, 1)], constant_values=np.nan)[:, IDS + 1]),
        ("x.scatter_add(ids, b.constant(1.0), 'b')", "ab", scattered()),
        ("b.iota(x.spec, 'b') + b.full(spec(f32, a=2), 7)", "ab", np.float32([[7, 8, 9]] * 2)),
        ("b.constant([1, 2, 3, 4, 5, 6], x.spec)", "ab", np.float32([[1, 2, 3], [4, 5, 6]])),
        ("ids.astype(f32)", "pq", IDS.astype(np.float32)),
        ("b.bind(lax.cumsum_p, x, axis=1, reverse=False)", "ab", X.cumsum(1)),
        ("b.bind(lax.top_k_p, x, k=3, axis=1)[0]", "ab", -np.sort(-X)),
        ("b.call(lambda u, v: u @ v.T, x, y)", "ac", X @ Y.T),
        ("b.scan(3, [x, y], lambda _, c: [c[0] * 2, c[1] + c[0].sum('a')])[1]", "cb", Y + 7 * X.sum(0)),
        ("b.scan(0, x, lambda _, c: c[0] * 2)[0]", "ab", X),
        (
            "b.scan(2, x, lambda i, c: i.scan(2, c, lambda _, d: y.sum('c') * d[0] + c[0] * 0))[0]",
            "ab",
            X * Y.sum(0) ** 4,
        ),
    ],
)
def test_operations_match_axes_by_name(expression, names, expected):
    program = built(expression)
    program.verify()
    assert program.output_specs[0].names == tuple(names)
    assert_close(program(X, Y, Z, IDS)[0], expected.astype(np.float32), 1e-5)
    assert cp.loads(cp.dumps(program)).output_specs == program.output_specs


@pytest.mark.parametrize(
    ("expression", "kind"),
    [
        ("x.sum('c')", "AxisNotFound"),
        ("x.contract(y, 'a')", "AxisNotFound"),
        ("x.broadcast_to(y.spec)", "AxisNotFound"),
        ("sparse_cross_entropy(z, ids, 'b')", "AxisNotFound"),
        ("x.rename('a', 'b')", "DuplicateAxis"),
        ("x.sum('a', 'a')", "DuplicateAxis"),
        ("Spec(f32, [Dim('a', 1), Dim('a', 1)])", "DuplicateAxis"),
        ("embedding(x, ids.rename(p='a'), 'b')", "DuplicateAxis"),
        ("x + y.rename(c='a')", "AxisExtentMismatch"),
        ("x.contract(y.rename(c='a'), 'b')", "AxisExtentMismatch"),
        ("x.split('b', u=2, v=2)", "AxisExtentMismatch"),
        ("Dim('', 1)", "AxisNameEmpty"),
        ("x.rename('a', '#a')", "AxisNameReserved"),
        ("Dim('#batch', 1)", "AxisNameReserved"),
        ("spec(f32, a=-1)", "InvalidDimension"),
        ("spec(f32, a=1.5)", "InvalidDimension"),
        ("b.scan(-1, x, lambda _, c: c)", "InvalidDimension"),
        ("x.reshape({'n': 5})", "ShapeMismatch"),
        ("b.constant([1, 2], x.spec)", "ShapeMismatch"),
        ("b.scan(1, x, lambda _, c: y)", "ShapeMismatch"),
        ("b.bind(lax.add_p, x, y)", "ShapeMismatch"),
        ("x + ids", "DTypeMismatch"),
        ("ids * 0.5", "DTypeMismatch"),
        ("ids.exp()", "DTypeMismatch"),
        ("embedding(x, y, 'a')", "DTypeMismatch"),
        ("sparse_cross_entropy(x, x.sum('b'), 'b')", "DTypeMismatch"),
        ("b.while_loop(lambda _, c: c[0].sum(), lambda _, c: c, x)", "DTypeMismatch"),
        ("b.constant([1.5, 2], spec(i32, n=2))", "DTypeMismatch"),
        ("b.constant(2**40, spec(i32))", "DTypeMismatch"),
        ("b.constant(b.constant, spec(f32))", "DTypeMismatch"),
        ("b.full(spec(bool, n=2), 2)", "DTypeMismatch"),
        ("spec('U3')", "DTypeMismatch"),
        ("x.transpose('a')", "RankMismatch"),
        ("sparse_cross_entropy(x, ids, 'b')", "RankMismatch"),
        ("spec(f32, a=2**40, b=2**40)", "SizeOverflow"),
        ("b.full(spec(f32, m=2**40), 1) * b.full(spec(f32, n=2**40), 1)", "SizeOverflow"),
        ("x + Builder('other').input('x', x.spec)", "InvalidOperation"),
        ("b.input('x', x.spec)", "InvalidOperation"),
        ("None", "InvalidOperation"),
        ("b.scan(1, x, lambda _, c: None)", "InvalidOperation"),
        ("b.bind(lax.sin, x)", "InvalidOperation"),
        ("b.bind(lax.transpose_p, x)", "InvalidOperation"),
    ],
)
def test_a_faulty_operation_raises_at_once(expression, kind):
    with pytest.raises(ProgramError, match="\nAt ") as caught:
        built(expression)
    assert caught.value.kind == kind == pickle.loads(pickle.dumps(caught.value)).kind


def test_an_error_from_a_dataclass_has_the_users_line():
    with pytest.raises(ProgramError, match="\nAt .*test_building.py"):
        Dim("", 1)


def test_one_spec_or_output_needs_no_list_and_a_number_is_an_example():
    assert_close(define("one", spec(f32, a=2, b=3), lambda b, args: X)(Y[:2]), (X,))
    assert_close(cp.from_function(lambda x, rate: x * rate, X, 0.1)(X, 3.0), (3 * X,))


def test_types_compare_by_name_and_order():
    assert spec(f32, row=2, col=0) == Spec("float32", [Dim("row", 2), Dim("col", 0)])
    others = spec(f32, col=2, row=2), spec(f32, row=2, col=2), spec(i32, row=2, col=2), spec(f32, r=2, col=2)
    assert len(set(others)) == 4


def test_a_program_can_be_inspected_but_not_changed():
    program = classifier()
    assert [op.id for op in program.operations] == list(range(len(program.operations)))
    assert {op.kind for op in program.operations} >= set(cp.Kind) - {"custom_call"}
    assert [(op.name, op.result) for op in program.parameters] == [
        ("table", spec(f32, vocab=5, ch=3)),
        ("ids", spec(i32, b=2, t=2)),
    ]
    assert program.output_names == ("loss", "counts") and program.type_of(program.outputs[1]) == spec(f32, vocab=5)
    assert "%3: float32[b=2, t=2, ch=3] = gather %0 %2" in repr(program)
    with pytest.raises(AttributeError):
        program.name = "other"


def test_arguments_are_checked_and_may_be_named():
    program, (table, ids) = classifier(), CLASSIFIER_INPUTS
    assert program(ids=ids.astype(np.int64), table=table)[0] == program(table, ids)[0]
    for args, kind in (
        ((table[:2], ids), "ShapeMismatch"),
        ((table, table), "DTypeMismatch"),
        ((table,), "InvalidOperation"),
    ):
        with pytest.raises(ProgramError) as caught:
            program(*args)
        assert caught.value.kind == kind


def test_a_constant_is_a_copy():
    data, array, b = X.copy(), jnp.asarray(X), Builder("constants")
    program = b.finish(b.constant(data, SPECS["x"]) + b.constant(array, ["a", "b"]))
    data[:] = 0
    array.delete()
    assert_close(program()[0], 2 * X)


def test_cross_entropy_takes_targets_in_any_order():
    logits, targets = Z * np.float32(1000), RNG.integers(0, 3, (4, 2)).astype(np.int32)
    losses = (cp.sparse_cross_entropy, cp.sparse_cross_entropy_mean)
    program = define("loss", [SPECS["z"], spec(i32, c=4, a=2)], lambda _, args: [f(*args, "b") for f in losses])
    expected = scipy.special.logsumexp(logits, 0) - np.take_along_axis(logits, targets.T[None], 0)[0]
    np.testing.assert_allclose(program(logits, targets)[0], expected, atol=1e-3)
    np.testing.assert_allclose(program(logits, targets)[1], expected.mean(), rtol=1e-5)
    assert (np.isnan(program(logits, targets + 1)[0]) == (targets.T == 2)).all()


def test_random_values_follow_the_library():
    def body(b, args):
        keys = cp.random.split(cp.random.seed(args[0]), Dim("k", 2))
        counters = b.iota(spec(i32, step=3), "step")
        return cp.random.uniform(keys, {"n": 4}), cp.random.counter_uniform(cp.random.seed(b, 5), counters)

    program = define("noise", [spec(i32)], body)
    assert [x.names for x in program.output_specs] == [("k", "n"), ("step",)]
    drawn, counted = program(5)
    key = cotan.random.key(5)
    assert_close(drawn, np.stack([cotan.random.uniform(one, (4,)) for one in cotan.random.split(key)]))
    assert_close(counted, np.stack([cotan.random.uniform(cotan.random.fold_in(key, i)) for i in range(3)]))
    by_key = define("by_key", [cp.random.key_spec()], lambda _, args: cp.random.uniform(args[0]))
    assert by_key(key)[0] == cotan.random.uniform(key)


def test_a_while_loop_over_sub_programs():
    state = [spec(f32), spec(f32)]
    unsettled = define("unsettled", state, lambda _, c: abs(c[1] * c[1] - c[0]) > 1e-5)
    improved = define("improved", state, lambda _, c: [c[0], (c[1] + c[0] / c[1]) / 2])
    root = define("root", [spec(f32)], lambda b, args: b.while_loop(unsettled, improved, [args[0], 1.0])[1])
    assert abs(root(2.0)[0] - 2**0.5) < 1e-5

    def countdown(b, args):
        return b.while_loop(lambda _, c: c[0] > args[1], lambda _, c: [c[0] - 1, c[1] + args[1]], [args[0], 0])

    assert define("countdown", [spec(i32), spec(i32)], countdown)(7, 2) == (2, 10)


def test_eigenproblems_and_convolutions_are_one_bind_away():
    b = Builder("notebook")
    matrix, signal = b.input("matrix", spec(f32, row=3, col=3)), b.input("signal", spec(f32, n=1, ch=1, t=6))
    options = {"lower": True, "sort_eigenvalues": True, "subset_by_index": None, "algorithm": None}
    _, values = b.bind(lax.linalg.eigh_p, matrix, **options)
    smoothed = b.call(lambda x: lax.conv(x, np.ones((1, 1, 3), np.float32), (1,), "VALID"), signal)
    found = b.finish([values, smoothed])(Y.T @ Y, X.reshape(1, 1, 6))
    assert_close(found[0], np.linalg.eigvalsh(Y.T @ Y), 1e-4)
    assert_close(found[1][0, 0], np.convolve(X.ravel(), np.ones(3, np.float32), "valid"))


def test_tracing_keeps_names():
    def layer(params, x):
        return {"y": jnp.tanh(x @ params["w"] + params["bias"]).T, "n": x.sum(1)}

    program = cp.from_function(layer, {"w": spec(f32, b=3, c=4), "bias": spec(f32, c=4)}, SPECS["x"])
    assert [op.name for op in program.parameters] == ["params['bias']", "params['w']", "x"]
    assert dict(zip(program.output_names, program.output_specs)) == {"y": spec(f32, c=4, a=2), "n": spec(f32, a=2)}
    assert_close(program.pick("y")(Y[:, 0], Y.T, X)[0], np.tanh(X @ Y.T + Y[:, 0]).T)
    assert_close(cotan.grad(lambda x: program(Y[:, 0], Y.T, x)[program.output_index("n")].sum())(X), np.ones_like(X))


def test_wide_types_need_no_option():
    program = cp.from_function(lambda x: jnp.exp(x).sum(), spec(cp.f64, n=2))
    data = np.array([1e-12, 1.0])
    assert float(cp.loads(cp.dumps(program.grad()))(data)[0].__array__()[0]) == pytest.approx(np.exp(1e-12), abs=1e-15)


def test_a_program_cannot_close_over_a_tracer_or_a_ref():
    with pytest.raises(ProgramError, match="Make it a parameter"):
        cotan.jit(lambda w: cp.from_function(lambda x: x * w, SPECS["x"]))(X)
    cell = cotan.new_ref(X)
    with pytest.raises(ProgramError, match="Make it a parameter"):
        cp.from_function(lambda: cell[...])
