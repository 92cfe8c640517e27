import gc
import platform

import numpy as np
import pytest
import random_programs
import simulated_gpu

import cotan as jax
import cotan.numpy as jnp
from cotan import program

RANDOM = np.random.default_rng(0)
WIDTHS = [96, 80, 72, 64]
LAYERS = [RANDOM.normal(size=shape).astype("float32") / 8 for shape in zip(WIDTHS, WIDTHS[1:])]
X = RANDOM.normal(size=(200, 96)).astype("float32")


def network(*activations, layers=LAYERS):
    def forward(x):
        for w, activation in zip(layers, activations):
            x = activation(x @ w)
        return jax.nn.softmax(x)

    return forward


def same(results, expected):
    for result, wanted in zip(results, jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


FORWARD = network(jnp.tanh, jax.nn.relu, jnp.sin)
P = program.from_function(FORWARD, X)


def test_staged_cached_and_direct_compilation_agree():
    cache = program.CompilerCache()
    for seed in range(12):
        with jax.enable_x64(True):
            function, args = random_programs.make(seed)
            expected, p = jax.jit(function)(*args), program.from_function(function, *args)
        same(program.run_cpu(p, *args), expected)
        same(program.compile(program.emit(program.prepare(program.lower(p)))).load()(*args), expected)
        same(cache.refresh(p).executable(*args), expected)


def test_each_stage_takes_any_earlier_one():
    stages = [program.lower, program.prepare, program.emit]
    for earlier in [P, *(stage(P) for stage in stages)]:
        compiled = program.compile(earlier, "cpu")
        same(compiled.load()(X), jax.jit(FORWARD)(X))
        assert {"translate", "plan", "emit", "llvm"} <= compiled.times.keys() and compiled.code[0][:4] == b"\x7fELF"


def test_lowering_forgets_names_but_not_constants():
    renamed = program.from_function(FORWARD, program.spec("float32", row=200, feature=96), name="other")
    scaled = program.from_function(network(jnp.tanh, jax.nn.relu, jnp.sin, layers=[2 * w for w in LAYERS]), X)
    first, second, third = (program.lower(p) for p in (P, renamed, scaled))
    assert first.fingerprint() == second.fingerprint() != third.fingerprint() and "feature" not in second.text


def test_kernel_summaries_describe_the_code():
    prepared = program.prepare(P, "cpu", program.CompileOptions(threads=3))
    artifact = program.emit(prepared)
    products = [kernel for kernel in prepared.kernels if kernel.schedule.kind == "matrix"]
    assert [x.operations for x in products] == [("dot_general",)] * 3 and len(
        {x.body_fingerprint for x in products}
    ) == 3
    assert [artifact.kernels.by_work_item(x.work_item_id).element_count for x in products] == [
        200 * n for n in WIDTHS[1:]
    ]
    for kernel, code in zip(prepared.kernels, artifact.kernels, strict=True):
        assert prepared.kernels.by_work_item(kernel.work_item_id) is kernel and 1 <= kernel.schedule.threads <= 3
        assert (code.entry_name, code.launch_geometry, code.source) == (
            kernel.entry_name,
            kernel.launch_geometry,
            "generated",
        )
        assert f"define void @{code.entry_name}(" in artifact.code and 0 < code.code_size < len(artifact.code)
    (tanh,) = [kernel for kernel in prepared.kernels if kernel.operations == ("tanh",)]
    assert tanh.argument_count == 2 and "tanh" in tanh.ir and tanh.schedule.kind == "flat"
    buffers, arena = artifact.buffer_plan
    assert ("input", 0, X.nbytes) in buffers and all(
        x.offset + x.byte_size <= arena for x in buffers if x.place == "arena"
    )
    with pytest.raises(KeyError):
        prepared.kernels.by_work_item(999)


def test_library_kernels_stay_apart_and_keep_the_results():
    def body(b, args):
        logits, targets = args
        return program.sparse_cross_entropy((logits * logits).tanh(), targets, "class").exp()

    specs = [program.spec("float32", row=200, **{"class": 96}), program.spec("int32", row=200)]
    loss = program.define("loss", specs, body)
    scatter = program.from_function(
        lambda x, ids: jax.lax.map(lambda y: jnp.tanh(y).at[ids].add(y), x[None].repeat(2, 0)), *specs
    )
    for p, name in (loss, "sparse_cross_entropy"), (scatter, "scatter-add"):
        args, kept = (X, np.arange(200, dtype="int32") % 96), program.prepare(p, options={"library_kernels": True})
        sources = {x.operations: y.source for x, y in zip(kept.kernels, program.emit(kept).kernels)}
        assert [operations for operations, source in sources.items() if source == "library"] == [(name,)]
        assert {kernel.source for kernel in program.emit(p).kernels} == {"generated"}
        np.testing.assert_allclose(program.compile(kept).load()(*args)[0], p(*args)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other processor is an AArch64")
def test_other_processors_compile_but_do_not_load():
    compiled = program.compile(P, options={"cpu": "neoverse-n1"})
    assert int.from_bytes(compiled.code[0][18:20], "little") == 183  # ELF's number for AArch64
    with pytest.raises(RuntimeError, match="cannot run on this processor"):
        compiled.load()


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda: program.prepare(P, "tpu"), ValueError),
        (lambda: program.prepare(P, "cpu", {"cpu": "pentium9"}), ValueError),
        (lambda: program.prepare(P, "cpu", {"threads": 0}), ValueError),
        (lambda: program.prepare(P, "cpu", 3), TypeError),
        (lambda: program.lower(FORWARD), TypeError),
        (lambda: program.CompilerCache("tpu"), ValueError),
    ],
)
def test_bad_requests(call, error):
    with pytest.raises(error):
        call()


def test_a_refresh_compiles_only_what_changed_and_older_executables_live_on():
    cache, versions = (
        program.CompilerCache(),
        [FORWARD, network(jnp.tanh, jnp.cos, jnp.sin), network(jnp.exp, jnp.cos, jnp.sin)],
    )
    assert cache.current is cache.current_prepared is None
    updates = [cache.refresh(program.from_function(f, X), source="net.py", variant="a") for f in [*versions, FORWARD]]
    assert [x.compiled_kernels for x in updates[1:]] == [1, 1, 0] and updates[0].reused_kernels == 0
    assert all(x.request_changed and not x.reused and (x.source, x.variant) == ("net.py", "a") for x in updates)
    assert cache.current is updates[-1].executable and cache.current_prepared is updates[-1].prepared
    executables = [update.executable for update in updates[1:]]
    del cache, updates
    jax.clear_caches(), gc.collect()
    for executable, function in zip(executables, [*versions[1:], FORWARD]):
        same(executable(X), jax.jit(function)(X))


def test_a_stage_is_reused_only_for_the_same_inputs():
    cache = program.CompilerCache("cpu")
    first, again = cache.refresh(P), cache.refresh(program.from_function(FORWARD, X))
    assert first.changed == ("lowered", "prepared", "artifact", "executable")
    assert (again.reused, again.request_changed, again.changed, again.executable) == (True, False, (), first.executable)

    retrained = network(jnp.tanh, jax.nn.relu, jnp.sin, layers=[-w for w in LAYERS])
    update = cache.refresh(program.from_function(retrained, X))
    assert (update.changed, update.compiled_kernels) == (("lowered", "executable"), 0)
    same(update.executable(X), jax.jit(retrained)(X))
    same(first.executable(X), jax.jit(FORWARD)(X))

    update = cache.refresh(P, {"threads": 7})
    assert update.request_changed and update.compiled_kernels
    same(update.executable(X), jax.jit(FORWARD)(X))


def test_a_failed_refresh_changes_nothing():
    cache, b = program.CompilerCache(), program.Builder("opaque")
    good, x = cache.refresh(P), b.input("x", program.spec("float32", n=3))
    with pytest.raises(program.ProgramError, match="mystery"):
        cache.refresh(b.finish(b.custom_call("mystery", 1, [x], x.spec)))
    other = program.from_function(network(jnp.exp, jnp.cos, jnp.sin), X)
    with pytest.raises(program.WorkLimitError, match="2 new kernels"):
        cache.refresh(other, max_new_kernels=1)
    assert (cache.current, cache.current_prepared) == good[:2] and cache.refresh(P).reused
    assert cache.refresh(other, max_new_kernels=2).compiled_kernels == 2


def test_the_cache_keeps_library_calls_and_callbacks_apart():
    square, cache = (X.T @ X + np.eye(96, dtype="float32"))[None].repeat(9, 0), program.CompilerCache()
    functions = [jnp.linalg.cholesky, jnp.linalg.inv, lambda x: jnp.linalg.cholesky(jnp.linalg.inv(x))]
    functions += [lambda x, n=n: jax.pure_callback(lambda x: x + n, x, x) for n in (1, 2)]
    for function in functions:
        same(cache.refresh(program.from_function(function, square)).executable(square), jax.jit(function)(square))


def test_symbolic_sizes_go_through_every_stage():
    cache, shape = program.CompilerCache(), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 96"), "float32")
    for function in FORWARD, network(jnp.tanh, jnp.cos, jnp.sin):
        p = program.from_function(function, shape)
        update = cache.refresh(p)
        assert len(update.prepared.kernels) == len(program.emit(p).kernels) > 3
        for rows in 1, 37, 200:
            same(update.executable(X[:rows]), program.run_cpu(p, X[:rows]))
            np.testing.assert_allclose(update.executable(X[:rows])[0], function(X[:rows]), rtol=1e-4)
    assert update.compiled_kernels == 1


def test_ptx_needs_no_gpu():
    p = program.from_function(
        lambda x: jax.nn.softmax(jnp.tanh(x @ x.T)), jax.ShapeDtypeStruct((2048, 1024), "float32")
    )
    prepared = program.prepare(program.lower(p), "cuda", {"capability": 80})
    artifact = program.emit(prepared)
    assert (artifact.backend, artifact.code_format) == ("cuda", "ptx") and ".target sm_80" in artifact.code
    (product, rows), (library, generated) = prepared.kernels, artifact.kernels
    assert (product.schedule.kind, library.source, library.element_count) == ("matrix", "library", 2048**2)
    assert {"tanh", "exp"} <= set(rows.operations) and rows.launch_geometry.threads % 32 == 0
    assert f".entry {generated.entry_name}(" in artifact.code and 0 < generated.code_size < len(artifact.code)
    assert (generated.source, generated.required_features) == ("generated", ("sm_80",))
    assert ("output", 0, 4 * 2048**2) in artifact.buffer_plan.buffers
    assert program.compile(artifact).code == (artifact.code.encode(),) and "matmul" in program.show(p, "cuda")
    with pytest.raises(ValueError, match="capability"):
        program.prepare(p, "cuda", {"capability": 12})


def test_compiled_and_cached_programs_load_on_a_gpu():
    retrained, cache = (
        network(jnp.tanh, jax.nn.relu, jnp.sin, layers=[-w for w in LAYERS]),
        program.CompilerCache("cuda"),
    )
    expected = [np.asarray(function(X[:4])) for function in (FORWARD, FORWARD, retrained)]
    first, second = (program.from_function(function, X[:4]) for function in (FORWARD, retrained))
    with simulated_gpu.gpus() as [device]:
        options = {"capability": 80}
        updates = [cache.refresh(p, options) for p in (first, second)]
        assert updates[1].changed == ("lowered", "executable")
        functions = [program.compile(first, "cuda", options).load(), *(update.executable for update in updates)]
        for function, wanted in zip(functions, expected):
            (result,) = function(X[:4])
            assert result.devices() == {device}
            np.testing.assert_allclose(result, wanted, rtol=1e-2)
