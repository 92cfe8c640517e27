"""Transforms of programs, against the same transforms of the plain function in JAX."""

import collections

import jax
import numpy as np
import pytest
from oracle import assert_close
from stored_programs import CLASSIFIER_INPUTS, classifier, clipped_gradient, countdown

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan import program as cp
from cotan.program import Dual, ProgramError, define, f32, i32, spec

RNG = np.random.default_rng(0)
X, W, T = (RNG.standard_normal(shape).astype(np.float32) for shape in ((2, 3), (5, 3), (2, 3)))
IDS = np.int32([4, 1])
SPECS = {"x": spec(f32, b=2, ch=3), "ids": spec(i32, b=2), "w": spec(f32, vocab=5, ch=3)}
VECTOR = spec(f32, n=3)


def named_loss(b, args):
    x, ids, w = args
    (hidden,) = b.scan(3, x + cp.embedding(w, ids, "vocab"), lambda _, c: c[0].tanh() * x)
    return cp.sparse_cross_entropy_mean(hidden.contract(w, "ch"), ids, "vocab") + x.maximum(0).max()


def plain_loss(library):
    def loss(x, ids, w):
        hidden = library.lax.fori_loop(0, 3, lambda _, h: library.numpy.tanh(h) * x, x + w[ids])
        chosen = library.nn.log_softmax(hidden @ w.T)[np.arange(2), ids]
        return -chosen.mean() + library.numpy.maximum(x, 0).max()

    return loss


ORACLE, ARGS = plain_loss(jax), (X, IDS, jax.numpy.asarray(W))
MAKERS = {
    "built": lambda: define("loss", SPECS, named_loss),
    "traced": lambda: cp.from_function(plain_loss(cotan), *SPECS.values()),
}


@pytest.fixture(params=MAKERS)
def loss(request):
    return cp.loads(cp.dumps(MAKERS[request.param]()))


def assert_all_close(found, expected):
    for x, y in zip(found, jax.tree.leaves(expected), strict=True):
        assert_close(x, np.asarray(y), 2e-5)


def kind_of(function, *args, **kwargs):
    with pytest.raises(ProgramError) as caught:
        function(*args, **kwargs)
    return caught.value.kind


def test_gradients(loss):
    before, gradient = loss.fingerprint(), loss.value_and_grad(["w", 0])
    assert gradient.input_specs == loss.input_specs and gradient.output_specs[1:] == (SPECS["w"], SPECS["x"])
    assert_all_close(gradient(X, IDS, W), jax.jit(jax.value_and_grad(ORACLE, (2, 0)))(*ARGS))
    assert_all_close(cp.grad(loss, "x")(X, IDS, W), gradient(X, IDS, W)[2:])
    assert cp.loads(cp.dumps(loss)).fingerprint() == before


def test_jvp_takes_tangents_in_parameter_order(loss):
    expected = jax.jit(lambda: jax.jvp(lambda x, w: ORACLE(x, IDS, w), (X, W), (T, W * 2)))()
    assert_all_close(loss.jvp(["w", "x"])(X, IDS, W, T, W * 2), expected)


def test_second_derivatives(loss):
    expected = jax.jit(lambda: jax.jvp(lambda x: jax.grad(ORACLE)(x, *ARGS[1:]), (X,), (T,)))()
    assert_all_close(loss.grad("x").jvp("x")(X, IDS, W, T), expected)


def test_vmap(loss):
    xs, ids = np.stack([X, T, X + T], 1), np.int32([IDS, [0, 0], [2, 3]])
    batched = loss.grad("w").vmap(3, (1, 0, None), out_axis=-1)
    assert [x.names for x in batched.input_specs] == [("b", "#batch", "ch"), ("#batch", "b"), ("vocab", "ch")]
    assert batched.output_specs[0].names == ("vocab", "ch", "#batch")
    assert_all_close(batched(xs, ids, W), jax.jit(jax.vmap(jax.grad(ORACLE, 2), (1, 0, None), -1))(xs, ids, W))


def test_vmap_names_its_axis_and_broadcasts():
    program = define("pair", {"x": VECTOR, "y": VECTOR}, lambda _, args: {"sum": args[0] + args[1], "y": args[1]})
    twice = program.vmap(2, {"x": 0}).vmap(4, None)
    assert twice.output_specs[1].names == ("#batch1", "#batch", "n") and twice.output_names == ("sum", "y")
    assert_all_close(twice(X, T[0]), [np.broadcast_to(x, (4, 2, 3)) for x in (X + T[0], T[0])])
    assert program.vmap(0, axis_name="m").output_specs[0] == spec(f32, m=0, n=3)
    assert kind_of(program.vmap, 2, axis_name="n") == "DuplicateAxis"
    assert kind_of(program.vmap, 2, (0, 2)) == "RankMismatch"
    assert kind_of(program.vmap, -1) == "InvalidDimension"
    assert kind_of(program.vmap, 2, (0,)) == "InvalidOperation"


def test_pullback():
    program = define("three", dict.fromkeys("xyz", VECTOR), lambda _, a: [a[0].sin() * a[1], a[0].exp().sum() + 1])
    lin = cp.linearize(program, ["z", "x"])
    assert lin.differentiated_parameters == (0, 2)
    assert (lin.primal_input_count, lin.tangent_input_count) == (3, 2)
    assert (lin.primal_output_count, lin.tangent_output_count) == (2, 2)
    x, y, z = W[:3]
    cotangents = np.zeros(3, np.float32), T[0] * np.cos(x) * y + 2 * np.exp(x)
    assert_all_close(cp.pullback(lin).program(x, y, z, T[0], 2.0), cotangents)
    kept = lin.pullback(keep_primal_outputs=True).program(x, y, z, T[0], 2.0)
    assert_all_close(kept, (np.sin(x) * y, np.exp(x).sum() + 1, *cotangents))
    assert "sin" not in {op.name for op in cp.pullback(lin).program.operations}


def test_named_outputs_keep_their_names():
    program, (table, ids) = classifier(), CLASSIFIER_INPUTS
    assert program.jvp().output_names == ("loss", "counts", "d_loss", "d_counts")
    step = program.pick("loss").value_and_grad("table")
    assert step.output_names == ("loss", None)
    assert_all_close(step(table, ids), cotan.value_and_grad(lambda x: program(x, ids)[0])(table))
    pulled = program.linearize().pullback().program(table, ids, d_loss=1.0, d_counts=np.zeros(5))
    assert_all_close(pulled, step(table, ids)[1:])


def test_what_cannot_be_differentiated(loss):
    assert kind_of(loss.grad, "ids") == kind_of(loss.jvp, [1]) == "NonDifferentiableParameter"
    assert kind_of(loss.grad, "nobody") == kind_of(classifier().grad, 0) == "InvalidOperation"
    assert kind_of(classifier().pick("counts").grad, 0) == "RankMismatch"


def test_tied_maxima_share_and_scans_stay_loops():
    top = define("top", [VECTOR], lambda b, args: b.scan(1000, args, lambda _, c: c[0] * 1)[0].max()).grad()
    assert_all_close(top(np.float32([2, 1, 2])), [np.float32([0.5, 0, 0.5])])
    assert len(top.operations) < 50


@pytest.mark.parametrize(
    "function",
    [
        lambda x: clipped_gradient(x, 0.5).sum(),
        lambda x: countdown(x[0] ** 2) + lax.cond(x[1] > 0, jnp.sin, jnp.cos, x[2]),
        lambda x: cotan.checkpoint(lambda y: jnp.linalg.det(jnp.outer(y, y) + jnp.eye(3)))(x),
    ],
)
def test_gradients_through_other_primitives(function):
    program = cp.from_function(function, VECTOR)
    stored = cp.Linearization(cp.loads(cp.dumps((lin := program.linearize()).program)), *list(vars(lin).values())[1:])
    for found in (program.grad()(X[0]), stored.pullback().program(X[0], 1.0)):
        assert_all_close(found, [np.asarray(cotan.grad(function)(X[0]))])


class Depth:
    def bind(self, op, args):
        return 1 + max(args, default=0)

    def finish(self, outputs):
        return max(outputs)


def test_interpret_over_any_domain():
    program = define("chain", [VECTOR], lambda _, args: (args[0].exp() + args[0]).sum())
    assert cp.interpret(program, Depth()) == 4
    assert program.interpret([{"exp": lambda ctx: ctx.default() + 10}, {"unary": lambda ctx: 5}, Depth()]) == 17
    assert_all_close(cp.interpret(classifier(), cp.Evaluate(*CLASSIFIER_INPUTS)), classifier()(*CLASSIFIER_INPUTS))
    doubled = program.interpret([{"exp": lambda ctx: ctx.default(ctx.args[0] * 2)}, cp.Evaluate(X[0])])
    assert_all_close(doubled, [(np.exp(2 * X[0]) + X[0]).sum()])


def test_a_rewrite_that_only_looks_keeps_the_fingerprint(loss):
    seen = collections.Counter()
    assert cp.rewrite(loss, {}).fingerprint() == loss.fingerprint()
    assert loss.rewrite(lambda ctx: ctx.default()).fingerprint() == loss.fingerprint()
    assert loss.rewrite(lambda ctx: seen.update([ctx.op.name])).fingerprint() == loss.fingerprint()
    assert seen["tanh"] == 1  # which is in the loop
    assert loss.rewrite({"tanh": lambda ctx: 0}, nested=False).fingerprint() == loss.fingerprint()


@pytest.mark.parametrize(
    "key, near", [("tahn", "'tanh'"), ("unarry", "'unary'"), ("my_cal", "'my_call'"), (7, "key 7")]
)
def test_a_misspelt_key_is_refused(key, near):
    p = define("f", [VECTOR], lambda b, v: b.scan(2, v, lambda b, c: [b.custom_call("my_call", 1, c, VECTOR)]))
    rules = dict.fromkeys(["my_call", "owens_t", cp.Kind.scan, "projection", ("absent", 1)], lambda ctx: None)
    assert p.rewrite(rules).fingerprint() == p.fingerprint()
    rules[key] = print
    for use in lambda: p.rewrite(rules), lambda: p.interpret([rules, cp.Evaluate(X[0])]):
        with pytest.raises(ValueError, match=near):
            use()


def test_arguments_can_be_given_by_keyword():
    p = cp.from_function(f=lambda: jnp.float32(2))
    assert cp.run_cpu(p=p) == cp.CpuExecutor(p=p)() == cp.interpret(p=p, semantics=cp.Evaluate()) == (2,)
    session = cp.Session()
    h = session.compile(data=cp.dumps(p=cp.unroll(p=cp.rewrite(p=p, rules={}))))
    assert not session.inputs(h=h) and session.outputs(h=h)[0].byte_size == 4
    p = cp.from_function(lambda x: x.sum(), VECTOR)
    assert cp.lower(p=cp.grad(p=p, wrt=[0])).fingerprint() == cp.lower(p.grad()).fingerprint()
    assert cp.vmap(p=p, axis_size=2, in_axes=[0]).fingerprint() == p.vmap(2).fingerprint()


def test_rewriting_reaches_into_loops(loss):
    def rational(ctx):
        return 1 - 2 / ((ctx.args[0] * 2).exp() + 1)

    rewritten = loss.rewrite({"tanh": rational})
    assert "tanh" not in str(rewritten.jaxpr) and "tanh" in str(loss.jaxpr)
    assert_all_close(rewritten(X, IDS, W), loss(X, IDS, W))


def test_a_replaced_parameter_leaves_the_signature_and_zeros_spread():
    program = define("affine", dict.fromkeys("xab", VECTOR), lambda _, v: v[0] * v[1] + v[2] * 3)
    factors = []

    def multiply(ctx):
        factors.append(ctx.constant(1))
        return 0 if ctx.is_zero(1) else None

    rules = {
        "parameter": lambda ctx: 0 if ctx.op.name == "a" else None,
        "mul": multiply,
        "add": lambda ctx: ctx.args[1] if ctx.is_zero(0) else None,
    }
    simpler = program.rewrite(rules).pick(0)
    assert [op.name for op in simpler.operations] == ["x", "b", "constant", "mul"]
    assert [x.tolist() for x in factors] == [[0, 0, 0], 3]
    assert_all_close(simpler(X[0], X[1]), [X[1] * 3])


def test_handlers_see_traced_operands_under_one_set_of_names():
    program = cp.from_function(lambda x, y: x - y[None], spec(f32, a=3, b=3), spec(f32, a=3))
    rewritten = program.rewrite({"sub": lambda ctx: ctx.args[0] + -ctx.args[1]})
    assert_all_close(rewritten(W[:3], W[4]), [W[:3] - W[4]])


def test_a_replacement_must_have_the_same_type(loss):
    assert kind_of(loss.rewrite, {"tanh": lambda ctx: ctx.args[0].sum()}) == "RankMismatch"
    assert kind_of(loss.rewrite, {"tanh": lambda ctx: ctx.args[0].astype(i32)}) == "DTypeMismatch"


def test_a_rewritten_function_keeps_its_custom_derivative():
    program = cp.from_function(lambda x: clipped_gradient(x, 0.5).sum(), VECTOR)
    rewritten = cp.loads(cp.dumps(program.rewrite({"mul": lambda ctx: ctx.default() + 1})))
    assert_all_close(rewritten.value_and_grad()(X[0]), [(X[0] ** 2 + 1).sum(), np.clip(2 * X[0], -0.5, 0.5)])


def test_hooks_see_each_stage():
    program, seen = define("f", [VECTOR], lambda _, args: args[0].sin().sum()), collections.defaultdict(set)
    stages = ("jvp", "linearize", "pullback", "seed", "batch")
    hooks = {stage: lambda ctx, stage=stage: seen[stage].add(ctx.op.name) for stage in stages}
    program.grad(hooks=hooks).vmap(2, hooks=hooks)
    assert seen["seed"] == {"constant"} and {"sin", "cos"} <= seen["jvp"] == seen["linearize"]
    assert "cos" in seen["pullback"] & seen["batch"] and "sin" not in seen["pullback"]
    replacing = {"seed": lambda ctx: 8.0, "linearize": {"cos": lambda ctx: ctx.args[0].exp()}}
    assert_all_close(program.grad(hooks=replacing)(X[0]), [8 * np.exp(X[0])])
    with pytest.raises(ValueError, match="stages"):
        program.grad(hooks={"backward": {}})


def call(b, target, *args):
    return b.custom_call(target, 2, args, VECTOR)


def with_custom_calls():
    def body(b, args):
        return b.scan(2, args, lambda inner, c: call(inner, "triple", call(inner, "square", c[0])))[0].sum()

    return define("custom", [VECTOR], body)


IMPLEMENTATIONS = {("square", 2): lambda ctx: ctx.args[0] * ctx.args[0], "triple": lambda ctx: ctx.args[0] * 3}
FORWARD = {
    "square": lambda ctx: 2 * ctx.args[0].primal * ctx.args[0].tangent,
    "triple": lambda ctx: Dual(*[call(ctx.builder, "triple", x) for x in ctx.args[0]]),
}
BACKWARD = {"square": lambda ctx, ct: 2 * ctx.args[0] * ct, "triple": lambda ctx, ct: [ct * 3]}


def test_a_custom_call_without_a_rule_is_named():
    program = with_custom_calls()
    for attempt in (program.grad, program.jvp, lambda: program.vmap(2), lambda: program(X[0])):
        with pytest.raises(ProgramError, match="'square' .version 2") as caught:
            attempt()
        assert caught.value.kind == "MissingRule"
    with pytest.raises(ProgramError, match="'triple'.*transpose"):
        program.grad(jvp_rules=FORWARD)


@pytest.mark.parametrize(
    "derive",
    [
        lambda p: p.grad(vjp_rules=BACKWARD),
        lambda p: p.grad(jvp_rules=FORWARD, vjp_rules={"triple": BACKWARD["triple"]}),
        lambda p: seeded(p.linearize(jvp_rules=FORWARD).pullback(vjp_rules=BACKWARD).program),
    ],
)
def test_rules_give_custom_calls_their_derivatives(derive):
    gradient = cp.loads(cp.dumps(derive(with_custom_calls()))).rewrite(IMPLEMENTATIONS)
    assert_all_close(gradient(X[0]), [108 * X[0] ** 3])


def seeded(program):
    return program.rewrite({"parameter": lambda ctx: 1 if ctx.op.name.startswith("d_") else None})


def test_rules_override_built_in_ones():
    program = define("f", [VECTOR, VECTOR], lambda _, args: (args[0].tanh() * args[1]).sum())
    straight = program.grad(0, jvp_rules={"tanh": lambda ctx: ctx.args[0].tangent, "mul": lambda ctx: None})
    assert_all_close(straight(*X), [X[1]])
    one_sided = program.grad(vjp_rules={"mul": lambda ctx, ct: [None, ct * 5]})
    assert_all_close(one_sided(*X), [np.zeros(3, np.float32), np.full(3, 5, np.float32)])


def test_unroll(loss):
    unrolled = cp.unroll(loss)
    assert "scan" not in str(unrolled.jaxpr) and [op.name for op in unrolled.operations].count("tanh") == 3
    assert_all_close(unrolled(X, IDS, W), loss(X, IDS, W))
    assert_all_close(loss.grad("x").unroll()(X, IDS, W), loss.grad("x")(X, IDS, W))


@pytest.mark.parametrize("length", [0, 1, 3])
def test_unroll_nested_scans(length):
    def step(b, carries):
        return b.scan(2, carries, lambda _, c: [c[1], *c[2:], c[0] + 1])

    program = define("nested", [spec(f32)] * 10, lambda b, args: b.scan(length, args, step))
    assert {op.kind for op in program.unroll().operations} <= {"parameter", "constant", "binary"}
    expected = np.roll(np.arange(10) + (np.arange(10) < 2 * length), -2 * length)
    assert list(program.unroll()(*map(float, range(10)))) == list(expected)


def test_unroll_refuses_a_huge_result():
    program = define("long", [VECTOR], lambda b, args: b.scan(10**12, args, lambda _, c: c))
    assert kind_of(program.unroll) == "SizeOverflow"


SINE = cp.from_function(jnp.sin, 1.0)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *[(f"{name}(jnp.sin)", "Expected a Program") for name in ("grad", "jvp", "linearize", "unroll", "pick")],
        ("vmap(jnp.sin, 2)", "Expected a Program"),
        ("rewrite(dumps(p), {})", "Expected a Program"),
        ("pullback(p)", "result of `linearize`"),
        ("interpret(p, [{}])", "End a list of layers"),
        ("grad(p, jvp_rules=[{}])", "Rules map names"),
        ("grad(p, vjp_rules={'sin': lambda ctx, ct: ctx.default()})", "no layer below"),
    ],
)
def test_a_wrong_argument_is_explained(expression, message):
    with pytest.raises(TypeError, match=message):
        eval(expression, {name: getattr(cp, name) for name in cp.__all__} | {"jnp": jnp, "p": SINE})
