"""The wire format: what goes in comes out, and the layout is the one that the manual gives."""

import hashlib
import pathlib
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from meshes import cpu_devices
from oracle import assert_close
from stored_programs import CASES, CLASSIFIER_INPUTS, ELEMENTWISE, U, attention, classifier, straight_through, traced

import cotan
import cotan.numpy as jnp
from cotan import demo, lax
from cotan import program as cp
from cotan._core.jaxpr import jaxprs_in_params
from cotan.extend.core import Primitive
from cotan.interpreters import ad, mlir
from cotan.lax._opaque import Foreign, foreign_call_p, strided_view_p
from cotan.program import ProgramError, WireError, define, f32, spec
from cotan.program._wire import catalogue, decode, encode

HERE = pathlib.Path(__file__).parent
VECTOR = spec(f32, n=3)


def bits(x):
    return x.aval, np.asarray(cotan.random.key_data(x) if x.aval.kind == "x" else x).tobytes()


def reloaded(program):
    data = cp.dumps(program)
    loaded = cp.loads(data)
    assert cp.dumps(loaded) == data and loaded.fingerprint() == program.fingerprint()
    assert (loaded.input_specs, loaded.output_specs) == (program.input_specs, program.output_specs)
    return loaded


def primitives_in(jaxpr):
    inner = [primitives_in(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)]
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*inner)


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_program_gives_the_same_bits(name):
    function, *args = CASES[name]
    with cpu_devices(2):
        program = traced(function, *args)
        assert list(map(bits, reloaded(program)(*args))) == list(map(bits, program(*args)))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_primitives_come_back(name):
    program = traced(*ELEMENTWISE[name])
    (before,), (after,) = program.jaxpr.eqns, reloaded(program).jaxpr.eqns
    assert after.primitive is before.primitive and after.params == before.params


def test_the_cases_use_every_listed_primitive():
    used = set().union(*[primitives_in(traced(*case).jaxpr) for case in (CASES | ELEMENTWISE).values()])
    tested_by_themselves = "attachment custom_call custom_lin dim_as_value label rng_uniform sparse_cross_entropy"
    assert set(catalogue.NAMES) - used == set(tested_by_themselves.split())


def test_entropy_is_drawn_after_loading():
    program = reloaded(cp.from_function(lambda: lax.rng_uniform(0.0, 1.0, (8,))))
    assert (program()[0] != program()[0]).any()


def test_symbolic_sizes():
    n, m = cotan.export.symbolic_shape("n, m", constraints=["m >= 2"])
    program = reloaded(cp.from_function(lambda x: x[:, 1:].mean(0).reshape(-1), spec(f32, row=n, col=2 * m)))
    assert str(program.output_specs[0].shape[0]) == str(2 * m - 1)
    for x in (np.ones((2, 4), np.float32), np.arange(30, dtype=np.float32).reshape(5, 6)):
        assert_close(program(x)[0], x[:, 1:].mean(0))


def test_a_mesh_whose_devices_are_missing_can_be_inspected():
    assert "shard_map" in repr(reloaded(traced(*CASES["shard_map"])))


@pytest.mark.parametrize(
    "name", ["custom", "remat", "root", "linear_solve", "wrappers", "sparse", "attention", "solve"]
)
def test_a_loaded_program_has_the_same_gradient(name):
    function, *args = CASES[name]

    def gradient(f):
        return cotan.jit(cotan.grad(lambda x: sum(jnp.sin(y).sum() for y in cotan.tree.leaves(f(x, *args[1:])))))

    assert_close(gradient(reloaded(traced(function, *args)))(args[0]), gradient(function)(args[0]), 1e-4)


def test_custom_rules_are_stored_to_second_order():
    program = reloaded(cp.from_function(lambda x: straight_through(x) ** 3, spec(f32)))
    second = program.grad().grad()
    assert_close(second(1.2)[0], cotan.grad(cotan.grad(lambda x: straight_through(x) ** 3))(np.float32(1.2)))
    with pytest.raises(ProgramError, match="kept to order 2"):
        second.grad()


def test_a_rule_that_cannot_be_stored_fails_only_when_used():
    noisy = cotan.custom_jvp(lambda x: x * 2)
    noisy.defjvp(lambda primals, tangents: (cotan.debug.print("here"), (primals[0] * 2, tangents[0] * 2))[1])
    program = reloaded(cp.from_function(noisy, spec(f32)))
    assert program(3.0) == (6,)
    with pytest.raises(ProgramError, match="was not stored"):
        program.grad()


def test_a_users_primitive_is_stored_with_its_rules():
    twice_p = Primitive("add")  # the name must not confuse it with Cotan's own
    twice_p.def_abstract_eval(lambda x, *, note: x)
    with pytest.raises(WireError, match="add has no lowering"):
        cp.dumps(cp.from_function(lambda x: twice_p.bind(x, note=object()), spec(f32)))
    mlir.register_lowering(twice_p, mlir.lower_fun(lambda x, *, note: x * 2, multiple_results=False))
    ad.defjvp(twice_p, lambda t, x, *, note: t * 7)
    program = reloaded(cp.from_function(lambda x: twice_p.bind(x, note=object()) + 1, spec(f32)))
    assert program.value_and_grad()(3.0) == (7, 7)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("pure_callback", lambda x: cotan.pure_callback(np.sin, cotan.ShapeDtypeStruct((3,), f32), x)),
        ("debug_callback", lambda x: lax.fori_loop(0, 2, lambda _, y: (cotan.debug.print("{}", y), y)[1], x)),
        ("foreign_call", lambda x: foreign_call_p.bind(x, function=Foreign("anything", "at_all"), written=(0,))),
    ],
)
def test_what_calls_out_is_refused_by_name_and_line(name, function):
    program = cp.from_function(function, VECTOR)
    with pytest.raises(WireError, match=f"(?s){name} calls .*test_wire.py") as caught:
        cp.dumps(program)
    assert caught.value.kind == "NotStorable"
    assert program.fingerprint() == cp.rewrite(program, {}).fingerprint()


def test_the_fingerprint_covers_everything():
    def make(name="p", parameter="x", axis="n", dtype=f32, factor=2.0, output="y", operation="mul"):
        specs = {parameter: spec(dtype, **{axis: 3})}
        return define(name, specs, lambda _, args: {output: getattr(args[0], operation)(factor)})

    changes = {
        "name": "q",
        "parameter": "z",
        "axis": "m",
        "dtype": cp.f16,
        "factor": -2.0,
        "output": "w",
        "operation": "add",
    }
    assert len({make(**{key: x}).fingerprint() for key, x in changes.items()} - {make().fingerprint()}) == len(changes)
    assert make().fingerprint() == make().fingerprint() == pickle.loads(pickle.dumps(make())).fingerprint()


def test_equal_bodies_are_written_once():
    def layers(count):
        def function(x):
            for _ in range(count):
                x = cotan.jit(lambda y: jnp.sin(y) @ np.ones((3, 3), np.float32) * np.ones((500, 3)).sum(0))(x)
            return attention(x[None, :, None])

        return len(cp.dumps(traced(function, U)))

    assert layers(11) - layers(1) < 10 * 150


def test_attachments():
    jaxpr, metadata = (
        cotan.make_jaxpr(jnp.sin)(U),
        {"a": [1, 2**64 - 1, (2.5, None, 1j)], 3: b"\xff", "t": np.dtype("int8")},
    )
    data = encode([jaxpr, cotan.make_jaxpr(jnp.cos)(U)], metadata)
    (main, other), found = decode(data)
    assert found == metadata
    assert_close(main(U)[0] + other(U)[0] - cp.loads(data)(U)[0], np.cos(U))


def u32(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def text(string):
    return u32(len(string)) + string.encode()


def file(*operations, outputs=(0,)):
    return b"CTNP" + u32(1) + text("p") + graph(*operations, outputs=outputs)


def graph(*operations, outputs=(0,)):
    return u32(len(operations)) + b"".join(operations) + u32(len(outputs), *outputs)


def parameter(name="x", dtype=11, extent=3):
    return u32(0) + text(name) + u32(dtype, 1) + text("n") + struct.pack("<q", extent)


def scan(body, length=2):
    return u32(17) + struct.pack("<q", length) + u32(1, 0) + body


def full(name, /, **params):
    """Code 19, on operation 0, with one result whose axis is `n`."""
    entries = b"".join(text(key) + value for key, value in params.items())
    return u32(19) + text(name) + u32(1, 0, len(params)) + entries + u32(1, 1) + text("n")


def integer(number):
    return u32(3) + struct.pack("<q", number)


def symbolic(name, size, *constraints):
    return parameter(name, extent=-(2**63)) + text(size) + u32(len(constraints)) + b"".join(map(text, constraints))


def nested_scans(depth):
    body = graph(parameter())
    for _ in range(depth):
        body = graph(parameter(), scan(body), u32(18, 1, 0), outputs=(2,))
    return b"CTNP" + u32(1) + text("p") + body


def doubling_calls(depth):
    """Each graph calls the one inside it twice: once as it defines it, and once by number."""
    body = graph(parameter())
    for number in range(1, depth + 1):
        calls = [full("jit", name=u32(6) + text("f"), jaxpr=u32(16) + ref) for ref in (u32(0) + body, u32(number))]
        body = graph(parameter(), *calls)
    return b"CTNP" + u32(1) + text("p") + body


def test_the_layout_is_as_specified():
    program = define("p", {"x": VECTOR}, lambda b, args: b.scan(2, args[0].exp() * args[0], lambda _, c: c))
    loop = u32(17) + struct.pack("<q", 2) + u32(1, 2) + graph(parameter("carry0"))
    assert cp.dumps(program) == file(parameter(), u32(2, 2, 0), u32(3, 2, 1, 0), loop, u32(18, 3, 0), outputs=(4,))
    summed = cp.loads(file(parameter(), full("cumsum", axis=integer(0), reverse=u32(1)), outputs=(1,)))
    assert summed(np.float32([1, 2, 3]))[0].tolist() == [1, 3, 6]
    assert cp.loads(nested_scans(8)).name == cp.loads(doubling_calls(5)).name == "p"


BAD = {
    "BadMagic": [b"ACTP" + file(parameter())[4:], b"PK"],
    "UnsupportedVersion": [b"CTNP" + u32(2), b"CTNP" + u32(0) + file(parameter())[8:]],
    "UnknownTag": [
        file(u32(20)),
        file(parameter(dtype=99)),
        file(parameter(), u32(2, 9, 0)),
        file(parameter(), full("cumsum", axis=u32(99))),
        file(parameter(), full("cumsum", axis=u32(15) + text("Foreign") + u32(0))),
        *[file(parameter(), full(name)) for name in ("foreign_call", "host_call", "strided_view", "libm", "relabel")],
    ],
    "InvalidReference": [
        file(parameter(), u32(2, 0, 1)),
        file(parameter(), outputs=(1,)),
        file(parameter(), full("jit", jaxpr=u32(16, 1))),
    ],
    "TooManyOperands": [file(parameter(), u32(16, 2**16 + 1))],
    "ScanTooDeep": [nested_scans(9), nested_scans(5000)],
    "TooLarge": [doubling_calls(40), file(parameter(), full("cumsum", axis=u32(8, 1) * 5000))],
    "InvalidArtifact": [
        b"",
        file(parameter()) + b"\0",
        b"CTNP" + u32(1, 2**32 - 1),
        b"CTNP" + u32(1, 0, 2**32 - 1),
        b"CTNP" + u32(1, 1) + b"\xff" + graph(parameter()),
        file(u32(1) + parameter(extent=2**50)[9:]),
        file(u32(1) + parameter(dtype=0)[9:] + b"\0\1\2"),
        file(parameter(extent=2**40), full("unstack", axis=integer(0))),
        file(symbolic("x", "(a+b+c+d+e+f+g+h)^64")),
        file(symbolic("x", "n"), symbolic("y", "n", "n >= 1000")),
    ],
    "InvalidDimension": [file(parameter(extent=-2)), file(parameter(), scan(graph(parameter()), -1))],
    "SizeOverflow": [file(parameter(extent=2**62))],
    "DTypeMismatch": [file(parameter(), parameter("y", 3), u32(3, 0, 0, 1))],
    "ShapeMismatch": [file(parameter(), parameter("y", extent=4), u32(3, 0, 0, 1))],
    "InvalidOperation": [
        file(parameter(), full("cumsum", axis=integer(-1), reverse=u32(1))),
        file(parameter(), full("cumsum", axis=integer(0))),
        file(parameter(), scan(graph(parameter(extent=4)))),
        file(parameter(), u32(18, 0, 0)),
    ],
}


@pytest.mark.parametrize(("kind", "number"), [(kind, i) for kind, cases in BAD.items() for i in range(len(cases))])
def test_bad_bytes_say_what_is_wrong(kind, number):
    with pytest.raises(WireError if kind in cp.WireKind.__members__ else ProgramError) as caught:
        cp.loads(BAD[kind][number])
    assert caught.value.kind == kind


@pytest.mark.parametrize("receiver", [0, 2])
def test_a_collective_must_fit_its_mesh(receiver):
    data, pair = cp.dumps(traced(*CASES["shard_map"])), text("perm") + u32(8, 2, 8, 2) + integer(0)
    with pytest.raises(ProgramError, match="ppermute"):
        cp.loads(data.replace(pair + integer(1), pair + integer(receiver)))


def test_deep_scans_are_refused_on_writing_too():
    def nest(depth):
        return lambda b, args: b.scan(1, args, nest(depth - 1)) if depth else args

    reloaded(define("deep", [VECTOR], nest(8)))
    with pytest.raises(WireError) as caught:
        cp.dumps(define("deeper", [VECTOR], nest(9)))
    assert caught.value.kind == "ScanTooDeep"


def test_a_strided_view_is_not_stored():
    with pytest.raises(WireError, match="strided_view"):
        cp.dumps(cp.from_function(lambda x: strided_view_p.bind(x, shape=(2,), starts=(0,), steps=((0, 2),)), VECTOR))


def test_version_1_still_loads():
    """The samples are kept for ever. Never write them again."""
    loss, counts = cp.loads((HERE / "classifier_v1.ctnp").read_bytes())(*CLASSIFIER_INPUTS)
    assert_close(np.append(counts, loss), np.append(*classifier()(*CLASSIFIER_INPUTS)[::-1]))
    mixed = cp.loads((HERE / "mixed_v1.ctnp").read_bytes())
    expected = mixture(U)
    assert_close(mixed(U)[0], expected)
    assert_close(mixed.grad()(U)[0], cotan.grad(mixture)(U))


def test_every_primitive_of_version_1_still_means_the_same():
    """The archive has the cases as the first release stored them. Only a program that differs today needs to run."""
    with zipfile.ZipFile(HERE / "cases_v1.zip") as archive, cpu_devices(2):
        for name in archive.namelist():
            function, *args = (ELEMENTWISE if name.startswith("elementwise/") else CASES)[pathlib.Path(name).stem]
            stored, fresh = cp.loads(archive.read(name)), traced(function, *args)
            if stored.dumps() != fresh.dumps():
                for found, expected in zip(stored(*args), fresh(*args), strict=True):
                    assert bits(found) == bits(expected) or np.allclose(found, expected, 1e-4, 1e-5, True), name
        assert len(archive.namelist()) > 150


def mixture(x):
    parts = [CASES[name][0](x) for name in ("custom", "scan", "remat", "pad", "fft", "pooling", "cumulative")]
    noise = cotan.random.normal(cotan.random.key(1), (3,)) * np.ones(3, "bfloat16")
    return sum(jnp.sin(y).sum() for y in cotan.tree.leaves(parts)) + jnp.linalg.det(x @ x.T) + noise @ x[0]


FRESH = """
import hashlib, pathlib, sys
import numpy as np
from cotan import program
data = pathlib.Path(sys.argv[1], "step.ctnp").read_bytes()
step = program.loads(data)
assert program.dumps(step) == data
outputs = step(*np.load(pathlib.Path(sys.argv[1], "inputs.npz")).values())
print(step.fingerprint(), hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in outputs)).hexdigest())
"""


def test_the_demos_training_step_survives_a_fresh_process(tmp_path):
    config = demo.Config(layers=2, width=32, context=16, batch=4)
    params = demo.initial_params(cotan.random.key(0), config)
    windows = np.random.default_rng(0).integers(0, 256, (config.batch, config.context + 1), np.int32)
    args = params, cotan.tree.map(jnp.abs, (params, params)), windows, np.int32(3), np.int32(100)
    program = cp.from_function(lambda *args: demo.train_step(*args, config), *args)
    (tmp_path / "step.ctnp").write_bytes(cp.dumps(program))
    np.savez(tmp_path / "inputs.npz", *cotan.tree.leaves(args))
    outputs = cotan.tree.leaves(demo.train_step(*args, config))
    done = subprocess.run([sys.executable, "-c", FRESH, tmp_path], capture_output=True, text=True, check=True)
    expected = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in outputs)).hexdigest()
    assert done.stdout.split() == [program.fingerprint(), expected]
