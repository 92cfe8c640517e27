"""Exporting, storing, loading and calling functions."""

import collections
import dataclasses
import functools
import json
import random
import subprocess
import sys
from pathlib import Path

import jax as real_jax
import numpy as np
import pytest
from symbolic_cases import CASES
from symbolic_checks import SPECS, arguments, assert_close, compilations, function_of

import cotan as jax
import cotan.numpy as jnp
from cotan import export
from cotan.program import ProgramError, WireError
from cotan.program._wire import decode, encode

SAMPLE = Path(__file__).with_name("version_1.ctnp")
PARAMS = {"w": np.arange(6, dtype=np.float32).reshape(3, 2) / 5 - 0.5, "b": np.float32(0.25)}


def model(params, x, *, count, xp=jnp):
    y = xp.tanh(x @ params["w"] + params["b"])
    return {"mean": y.sum(0) / x.shape[0], "rest": [y[1:] ** 2, None, count + x.shape[0]]}


def inputs(size):
    return np.linspace(-1, 1, 3 * size, dtype=np.float32).reshape(size, 3)


def exported_model(library=jax):
    x = library.ShapeDtypeStruct(library.export.symbolic_shape("b, 3"), np.float32)
    return library.export.export(library.jit(functools.partial(model, xp=library.numpy)))(PARAMS, x, count=1)


def reloaded(exported, vjp_order=0):
    return export.deserialize(exported.serialize(vjp_order))


def loss_of(function):
    def loss(params, x):
        out = function(params, x, count=1)
        return jnp.sum(out["mean"] ** 3) + out["rest"][0].sum()

    return loss


def test_fields_are_jaxs():
    ours, theirs = exported_model(), exported_model(real_jax)
    names = "fun_name in_tree out_tree in_avals out_avals platforms nr_devices ordered_effects uses_global_constants"
    for name in [*names.split(), "module_kept_var_idx", "disabled_safety_checks", "unordered_effects"]:
        assert str(getattr(ours, name)) == str(getattr(reloaded(ours), name)) == str(getattr(theirs, name)), name
    for name in "in_tree", "out_tree":
        assert str(getattr(ours.vjp(), name)) == str(getattr(theirs.vjp(), name))
    assert set(export.__all__) == set(real_jax.export.__all__)


@pytest.mark.parametrize("prepare", [lambda exported: exported, reloaded])
def test_one_compilation_serves_every_size(prepare):
    exported = prepare(exported_model())
    with compilations() as messages:
        results = {size: exported.call(PARAMS, inputs(size), count=2) for size in (2, 3, 3, 3, 64, 301)}
    assert len(messages) == 1
    results[1] = exported.call(PARAMS, inputs(1), count=2)
    for size, result in results.items():
        assert_close(result, model(PARAMS, inputs(size), count=np.int32(2), xp=np))


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda loss: jax.grad(loss, (0, 1)),
    "jit of grad": lambda loss: jax.jit(jax.grad(loss, (0, 1))),
    "grad of jit": lambda loss: jax.grad(jax.jit(loss)),
    "second order": lambda loss: jax.grad(lambda params, x: jax.grad(loss)(params, x)["w"].sum()),
    "vmap of grad": lambda loss: lambda params, x: jax.vmap(jax.grad(loss), (None, 0))(params, jnp.stack([x, -x])),
    "symbolic": lambda loss: jax.jit(
        lambda p, x: jax.grad(loss)(p, jnp.tile(x, (2, 1))), compiler_options={"symbolic_shapes": (None, "b, _")}
    ),
    "symbolic vmap": lambda loss: jax.jit(
        lambda p, x: jax.vmap(loss, (None, 0))(p, x[:, None] * x), compiler_options={"symbolic_shapes": (None, "b, _")}
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("prepare", [lambda exported: exported, lambda exported: reloaded(exported, 2)])
def test_calls_under_transformations(name, prepare):
    found, expected = (TRANSFORMATIONS[name](loss_of(f)) for f in (prepare(exported_model()).call, model))
    for size in 1, 5:
        assert_close(found(PARAMS, inputs(size)), expected(PARAMS, inputs(size)))


def test_a_loaded_function_has_the_derivatives_that_were_stored():
    with pytest.raises(ValueError, match="No VJP is available"):
        jax.grad(loss_of(reloaded(exported_model()).call))(PARAMS, inputs(2))
    once = reloaded(reloaded(exported_model(), 2), 1)
    assert once.has_vjp() and not once.vjp().has_vjp()
    with pytest.raises(ValueError, match="No VJP is available"):
        once.serialize(2)


def test_a_custom_rule_survives():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1) / g.shape[0],))
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n"), np.float32)
    loaded = reloaded(export.export(jax.jit(lambda x: 9 * clipped(x)))(spec), 1)
    assert_close(jax.grad(lambda x: loaded.call(x).sum())(jnp.ones(4)), jnp.full(4, 0.25))


@pytest.mark.parametrize("order", [0, 1])
def test_an_export_that_calls_a_loaded_one(order):
    inner = loss_of(reloaded(exported_model(), order).call)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 6"), np.float32)
    outer = reloaded(export.export(jax.jit(lambda x: inner(PARAMS, x.reshape(-1, 3))))(spec), order)
    found, expected = outer.call, lambda x: loss_of(model)(PARAMS, x.reshape(-1, 3))
    if order:
        found, expected = jax.grad(found), jax.grad(expected)
    assert_close(found(inputs(6).reshape(3, 6)), expected(inputs(6).reshape(3, 6)))


@pytest.mark.parametrize(
    "case", [case if n % 17 == 0 else pytest.param(case, marks=pytest.mark.slow) for n, case in enumerate(CASES)]
)
def test_every_operation_can_be_stored(case):
    function = jax.jit(function_of(case))
    exported = export.export(function)(*export.symbolic_args_specs(arguments(2, 2), SPECS))
    if "callback" in case:
        with pytest.raises(WireError):
            exported.serialize()
    elif all(node is None or node[0] in (tuple, list) for node in exported.out_tree.nodes):
        assert_close(reloaded(exported).call(*arguments(5, 3)), exported.call(*arguments(5, 3)))


def test_the_sample_of_version_1_loads_in_a_new_process():
    script = (
        "import json, sys, cotan, numpy as np\n"
        "f = cotan.export.deserialize(open(sys.argv[1], 'rb').read()).call\n"
        "params, x = {'w': np.ones((3, 2), 'f') / 4, 'b': 0.5}, np.ones((5, 3), 'f')\n"
        "value, slope = cotan.value_and_grad(lambda p: f(p, x, count=1)['mean'][0])(params)\n"
        "print(json.dumps([float(value), float(slope['b']), int(f(params, x, count=1)['rest'][2])]))"
    )
    output = subprocess.run([sys.executable, "-c", script, SAMPLE], capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(output), [np.tanh(1.25), 1 - np.tanh(1.25) ** 2, 6], rtol=1e-5)


Pair = export.register_namedtuple_serialization(collections.namedtuple("Pair", "a b"), serialized_name="tests.Pair")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    value: object
    by: int = dataclasses.field(metadata={"static": True})


export.register_pytree_node_serialization(
    Scaled,
    serialized_name="tests.Scaled",
    serialize_auxdata=lambda data: json.dumps(data).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def test_registered_containers():
    def f(pair, table):
        return Pair(Scaled(pair.a.value * pair.a.by, 5), table)

    args = Pair(Scaled(jnp.ones(2), 3), ()), collections.OrderedDict(z=1.0, a={2: jax.random.PRNGKey(0), 1: True})
    assert_close(reloaded(export.export(jax.jit(f))(*args)).call(*args), f(*args))
    with pytest.raises(ValueError, match="unregistered type"):
        export.export(jax.jit(lambda x: x))(collections.namedtuple("Other", "a")(1)).serialize()
    with pytest.raises(ValueError, match="Duplicate"):
        export.register_namedtuple_serialization(collections.namedtuple("Other", "a"), serialized_name="tests.Pair")


def test_constraints_survive():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n", constraints=["n >= 4", "mod(n, 2) == 0"]), np.float32)
    loaded = reloaded(export.export(jax.jit(lambda x: (jax.lax.top_k(x, 4)[0], x.reshape(-1, 2))))(spec))
    assert_close(loaded.call(jnp.arange(6.0)), (np.arange(5.0, 1, -1), np.arange(6.0).reshape(3, 2)))
    for size, words in (2, "n >= 4"), (5, "mod"):
        with pytest.raises(ValueError, match=words):
            loaded.call(jnp.ones(size))


def mistakes(library):
    ex, ones = library.export, np.ones((2, 3), np.float32)

    def of(function, *specs, **options):
        structs = [library.ShapeDtypeStruct(shape, np.float32) for shape in specs]
        return ex.export(library.jit(function), **options)(*structs)

    def add():
        return of(lambda x, y: x + y, *[ex.symbolic_shape("b, 3")] * 2)

    return {
        "pytree structure": lambda: add().call(ones, y=ones),
        "Dtype mismatch for args\\[1\\]": lambda: add().call(ones, ones.astype(np.int32)),
        "Rank mismatch for args\\[0\\]": lambda: add().call(ones[0], ones),
        "Shape mismatch for args\\[0\\].shape\\[1\\]": lambda: add().call(ones[:, :2], ones),
        "Found inconsistency": lambda: add().call(ones, ones[:1]),
        "Expected value >= 1": lambda: add().call(ones[:0], ones[:0]),
        "Cannot solve": lambda: of(abs, ex.symbolic_shape("a * b")),
        "mixing of symbolic scopes": lambda: of(lambda x, y: x, ex.symbolic_shape("a"), ex.symbolic_shape("a")),
        "not appearing in the shapes": lambda: of(lambda: library.numpy.ones(ex.symbolic_shape("a"))),
        "result of `jit`": lambda: ex.export(abs)(1.0),
        "exported for platforms": lambda: of(abs, (2, 3), platforms=["tpu"]).call(ones),
        "Cannot specify both": lambda: ex.symbolic_shape("a", constraints=["a >= 2"], scope=ex.SymbolicScope()),
        "Unsatisfiable": lambda: ex.SymbolicScope(["1 >= 2"]),
    }


@pytest.mark.parametrize("words", mistakes(jax))
def test_errors_are_jaxs(words):
    with pytest.raises(ValueError, match=words):
        mistakes(jax)[words]()
    with pytest.raises(Exception, match=words):
        mistakes(real_jax)[words]()


def test_platforms():
    for options in (
        {"platforms": ["cuda", "cpu"]},
        {"platforms": ["tpu"], "disabled_checks": [export.DisabledSafetyCheck.platform()]},
    ):
        assert reloaded(export.export(jax.jit(abs), **options)(1.0)).call(-2.0) == 2
    assert "stablehlo.abs" in export.export(jax.jit(abs))(1.0).mlir_module()


@pytest.mark.parametrize(
    "spec, like",
    [
        ("(a, b)", None),
        ("a,", None),
        ("", None),
        ("_, b, ...", (1, 2, 3, 4)),
        (None, (2, 3)),
        ("(2*a + 1, a*b, a^2, 3)", None),
    ],
)
def test_shapes_are_read_as_jax_reads_them(spec, like):
    assert str(export.symbolic_shape(spec, like=like)) == str(real_jax.export.symbolic_shape(spec, like=like))


def test_damaged_bytes_are_refused():
    data, rng = exported_model().serialize(1), random.Random(0)
    for _ in range(200):
        for bad in data[: rng.randrange(len(data))], rng.randbytes(rng.randrange(99)):
            with pytest.raises(WireError):
                export.deserialize(bad)


def test_altered_bytes_are_refused_or_are_another_function():
    data, rng, refused = exported_model().serialize(1), random.Random(0), 0
    for _ in range(300):
        altered = bytearray(data)
        altered[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        try:
            loaded = export.deserialize(altered)
        except (WireError, ProgramError):
            refused += 1
        else:
            assert (loaded.in_tree.num_leaves, loaded.out_tree.num_leaves) == (4, 3)
    assert refused > 150


@pytest.mark.parametrize(
    "changes",
    [
        {"export": jnp.ones(2)},
        {"name": 3},
        {"platforms": "cpu"},
        {"in_tree": [None] * 4},
        {"in_tree": [("list", None, 4), None, None, None, None]},
        {"out_tree": []},
        {"out_tree": [("tuple", None, 2**40), None, None, None]},
        {"out_tree": [("tuple", None, 3), None, None, None, None]},
        {"out_tree": [("dict", ("b", "a", "a"), 3), None, None, None]},
        {"out_tree": [("registered", ("os.system", b"true"), 3), None, None, None]},
        {"out_tree": [("registered", ("tests.Scaled", b"{"), 3), None, None, None]},
        {"out_tree": [("tuple", None, 1)] * 5000 + [("tuple", None, 3), None, None, None]},
        {"out_tree": ["text", 1.5]},
        {},
    ],
)
def test_a_well_formed_file_with_a_wrong_calling_convention_is_refused(changes):
    (main, derivative), metadata = decode(exported_model().serialize(1))
    with pytest.raises(WireError):
        export.deserialize(encode([main, derivative if changes else main], metadata | changes))


def test_a_newer_version_asks_for_an_upgrade():
    jaxprs, metadata = decode(SAMPLE.read_bytes())
    with pytest.raises(WireError, match="version 2.*Upgrade Cotan") as caught:
        export.deserialize(encode(jaxprs, metadata | {"export": 2}))
    assert caught.value.kind == "UnsupportedVersion"
