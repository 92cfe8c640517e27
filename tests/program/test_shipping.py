import ctypes
import re
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import random_programs

import cotan as jax
import cotan.numpy as jnp
from cotan import export, program
from cotan._backends.cpu import target
from cotan._cli import main

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"]
RANDOM = np.random.default_rng(0)
W, X = RANDOM.normal(size=(128, 128)).astype("float32") / 11, RANDOM.normal(size=(300, 128)).astype("float32")


def model(x):
    x, _ = jax.lax.scan(lambda x, _: (jnp.tanh(x @ W), None), x, length=3)
    return jax.nn.softmax(jnp.sin(1e4 * x))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def loaded(built):
    """The library's function, on sizes and arrays."""
    function = ctypes.CDLL(str(built.library))[f"{built.object.stem}_run"]
    return lambda *args: function(
        *(ctypes.c_int64(x) if type(x) is int else ctypes.c_void_p(x if x is None else x.ctypes.data) for x in args)
    )


def test_the_example_matches_python(tmp_path, request, capsys):
    example = request.config.rootpath / "examples" / "shipping"
    runpy.run_path(example / "train.py")["main"](tmp_path / "spirals.ctnp")
    assert float(capsys.readouterr().out.split()[1]) > 0.95
    main(["build", str(tmp_path / "spirals.ctnp"), "-o", str(tmp_path / "build")])
    assert [line.rpartition("/")[2] for line in capsys.readouterr().out.split()] == [
        "spirals.h",
        "spirals.o",
        "libspirals.so",
    ]
    run("cc", example / "predict.c", *STRICT, "-Ibuild", "-Lbuild", "-lspirals", "-Wl,-rpath,build", cwd=tmp_path)
    points = RANDOM.uniform(-1, 1, (300, 2)).astype("float32")
    printed = run("./a.out", input=" ".join(map(str, points.flat)).encode(), cwd=tmp_path, env={})
    stored = program.loads((tmp_path / "spirals.ctnp").read_bytes())
    expected = np.concatenate([program.run_cpu(stored, part)[0] for part in (points[:256], points[256:])])
    np.testing.assert_array_equal(np.array(printed.split(), "float32").reshape(-1, 3), expected)
    needed = re.findall(rb"lib(\w+)\.so\.\d", (tmp_path / "build" / "libspirals.so").read_bytes())
    assert set(needed) <= {b"c", b"m", b"pthread"}


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 150))])
def test_a_library_gives_the_bits_that_jit_does(seed, tmp_path):
    with jax.enable_x64(True):
        function, args = random_programs.make(seed)
        expected, p = [np.asarray(x) for x in jax.jit(function)(*args)], program.from_function(function, *args)
    built, results = program.build(p, tmp_path, name=f"random{seed}"), list(map(np.empty_like, expected))
    assert loaded(built)(*map(np.ascontiguousarray, args), *results) == 0
    assert [x.tobytes() for x in results] == [x.tobytes() for x in expected]


def test_many_threads_may_call_one_library(tmp_path):
    call = loaded(program.build(program.from_function(model, X), tmp_path, threads=3))

    def work(n):
        result = np.empty_like(X)
        assert call(X + n % 5, result) == 0
        return result

    expected = [jax.jit(model)(X + n) for n in range(5)]
    with ThreadPoolExecutor(6) as pool:
        assert all((result == expected[n % 5]).all() for n, result in enumerate(pool.map(work, range(60))))


FILTER = """
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "first.h"
#include "second.h"
float x[FIRST_IN_X_COUNT], y[FIRST_OUT_0_COUNT];
int main(int count, char **words) {
    int status = 0;
    first_set_threads(3);
    if (fread(x, sizeof x, 1, stdin) != 1 || first_run(x, y)) return 1;
    if (count > 1 && words[1] && fork()) return wait(&status) < 0 || status;
    return first_run(x, y) || second_run(y, x) || fwrite(x, sizeof x, 1, stdout) != 1;
}
"""


@pytest.mark.parametrize(
    "cpu, compiler, emulator",
    [
        ("host", "cc", []),
        ("x86-64", "x86_64-linux-gnu-gcc", []),
        ("neoverse-n1", "aarch64-linux-gnu-gcc", ["qemu-aarch64"]),
    ],
)
def test_two_objects_link_into_one_program_that_forks(cpu, compiler, emulator, tmp_path):
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs {compiler} {emulator}")
    for name, function in ("first", model), ("second", lambda x: x @ W):
        assert program.build(program.from_function(function, X), tmp_path, name=name, cpu=cpu, threads=2).library
    (tmp_path / "main.c").write_text(FILTER)
    run(compiler, "main.c", "first.o", "second.o", "-static", "-pthread", "-lm", *STRICT, cwd=tmp_path)
    command = [*emulator, "./a.out"] if emulator else ["./a.out", "fork"]  # QEMU cannot start threads after a fork
    result = np.frombuffer(run(*command, input=X.tobytes(), cwd=tmp_path), "float32").reshape(X.shape)
    np.testing.assert_allclose(result, model(X) @ W, atol=2e-3)


@pytest.mark.filterwarnings("ignore:There is no shared library")
@pytest.mark.parametrize(
    "cpu", [pytest.param(x, marks=[] if x in ("znver4", "aarch64") else pytest.mark.slow) for x in target._KINDS]
)
def test_every_named_processor(cpu, tmp_path, capfd):
    def products(x):
        narrow = [("bfloat16", "float32"), ("int8", "int32"), ("float16", "float16")]
        return model(x), [
            jnp.matmul(x.astype(a), x[:n].astype(a).T, preferred_element_type=b) for a, b in narrow for n in (1, 99)
        ]

    code = program.build(program.from_function(products, X), tmp_path, cpu=cpu).object.read_bytes()
    assert code[18] == (183 if target.named_target(cpu).triple.startswith("aarch64") else 62)  # ELF's machine
    assert capfd.readouterr().err == ""  # where LLVM says that it does not know a processor


def test_bad_arguments_are_refused(tmp_path):
    (rows,) = export.symbolic_shape("rows", constraints=["rows >= 2"])
    specs = jax.ShapeDtypeStruct((rows, 128), "float32"), jax.ShapeDtypeStruct((2,), "bool")
    p = program.from_function(lambda x, flags: x[flags.astype(int)] * x[1:].sum(), *specs)
    call, flags, result = loaded(program.build(p, tmp_path)), np.array([True, False]), np.zeros((2, 128), "float32")
    for rows in 0, -1, 1, 2**24, 2**40:
        assert call(rows, X, flags, result) == 4
    assert call(9, None, flags, result) == call(9, X, flags, X[8:]) == call(9, X, np.uint8([0, 200]), result) == 4
    assert not result.any() and call(9, X, flags, result) == 0
    np.testing.assert_allclose(result, X[[1, 0]] * X[1:9].sum(), rtol=1e-4)


def test_an_exported_function_builds_for_any_size(tmp_path):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("b, 128"), "float32")
    exported = export.export(jax.jit(lambda x: jax.nn.gelu(x @ W)[::2]))(shape)
    (tmp_path / "halves.ctnp").write_bytes(exported.serialize(vjp_order=1))
    for n, source in enumerate([exported, tmp_path / "halves.ctnp"]):
        call = loaded(program.build(source, tmp_path / str(n)))
        for rows in 1, 300, 7:
            result = np.empty((-(-rows // 2), 128), "float32")
            assert call(rows, X, result) == 0
            np.testing.assert_allclose(result, exported.call(X[:rows]), atol=1e-5)
    (tmp_path / "main.c").write_text(
        '#include "1/halves.h"\nint main(void) { return HALVES_OUT_0_COUNT(3 + 4) != 512; }\n'
    )
    run("cc", "main.c", *STRICT, cwd=tmp_path), run("./a.out", cwd=tmp_path)
    assert "float32[#0=b, #1=128]" in program.show(tmp_path / "halves.ctnp")


NAMES = ["int", "a b", "a_b", "A-B", "*/ #error /*", 'x"\\\n??/', "größe", "名前", "\x1b[2J\x7f7", "9" * 300, "&lt;"]


def awkward():
    b = program.Builder("../3 */ \n#error")
    values = [b.input(name, program.Spec("float32", [program.Dim(name, 2)])) for name in NAMES]
    return b.finish({name: x.exp() for name, x in zip(NAMES, values)})


def test_names_reach_the_header_only_as_text(tmp_path):
    built = program.build(awkward(), tmp_path / "out")
    assert {path.parent for path in built} == {tmp_path / "out"} and built.header.read_bytes().isascii()
    macros = re.findall(r"#define (\w+_NAME) ", built.header.read_text())
    prints = "".join(f'printf("%s|", {macro});' for macro in macros)
    (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "{built.header}"\nint main(void) {{ {prints} }}\n')
    run("cc", "-std=c99", "main.c", *STRICT, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path).decode().split("|")[:-1] == [awkward().name, *NAMES, *NAMES]


@pytest.mark.parametrize(
    "function, options, error, message",
    [
        (lambda x: jnp.linalg.svd(x)[1], {}, ValueError, r"LAPACK.*svd at .*test_shipping.py"),
        (lambda x: jax.pure_callback(np.sin, x, x), {}, ValueError, "Python callback"),
        (lambda x: jax.debug.print("{}", x), {}, ValueError, "Python callback"),
        (jnp.sin, {"cpu": "pentium9"}, ValueError, "neoverse-n1"),
        (jnp.sin, {"linker": "false"}, RuntimeError, "linker 'false' failed"),
        (jnp.sin, {"linker": "no-such-linker"}, RuntimeError, "cannot be run"),
    ],
)
def test_what_cannot_be_built_says_why_and_writes_nothing(function, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        program.build(program.from_function(function, X), tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


def test_without_a_linker_there_is_still_an_object(tmp_path, monkeypatch):
    p = program.from_function(jnp.sin, X)
    assert program.build(p, tmp_path).library.exists()
    monkeypatch.setenv("CC", "no-such-linker")
    with pytest.warns(UserWarning, match="no-such-linker is not installed"):
        assert program.build(p, tmp_path).library is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sin.h", "sin.o"]


def test_show(tmp_path, capsys):
    path = tmp_path / "model.ctnp"
    path.write_bytes(program.from_function(model, program.spec("float32", row=300, col=128)).dumps())
    main(["show", str(path)])
    signature, listing, kernels = capsys.readouterr().out.split("\n\n")
    assert "float32[row=300, col=128]" in signature and re.search(r"scan.*\n.*\n(      .*\n)+      .*tanh", listing)
    assert re.search(r"matrix +product_\w+ +dot_general", kernels)
    main(["show", str(path), "--dot"])
    assert capsys.readouterr().out.startswith("digraph {")
    assert all(line.isprintable() for line in program.show(awkward()).split("\n"))
    b = program.Builder("opaque")
    x = b.input("x", program.spec("float32"))
    assert "cannot be compiled: custom_call 'mystery'" in program.show(
        b.finish(b.custom_call("mystery", 1, [x], x.spec))
    )


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_graphviz_draws_the_picture(tmp_path):
    for p, text in (program.from_function(model, X), ">tanh<"), (awkward(), ">x&quot;\\\\n??/<"):
        (tmp_path / "p.ctnp").write_bytes(p.dumps())
        main(["show", str(tmp_path / "p.ctnp"), "-o", str(tmp_path / "p.svg")])
        assert text in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize("command", ["build", "show"])
@pytest.mark.parametrize(
    "content, message",
    [(None, "cannot read .*No such file"), (b"", "cut short.*Copy it again"), (b"hello, world", "CTNP")],
)
def test_the_command_explains_a_bad_file(command, content, message, tmp_path):
    if content is not None:
        (tmp_path / "model.ctnp").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([command, str(tmp_path / "model.ctnp"), "-o", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_the_header_of_an_exported_function_says_which_array_is_which(tmp_path):
    function = jax.jit(lambda p, *, rate: {"step": p["w"] * rate, "loss": p["w"].sum(), "fixed": 1})
    exported = export.export(function)({"w": W}, rate=0.1)
    header = program.build(exported, tmp_path).header.read_text()
    assert re.findall(r"\*((?:in|out)_\w+)", header) == "in_args_0_w in_kwargs_rate out_fixed out_loss out_step".split()
    assert export.deserialize(exported.serialize()).serialize() == exported.serialize()


def test_a_picture_never_replaces_its_program(tmp_path):
    (path := tmp_path / "model").write_bytes(data := program.from_function(jnp.sin, 1.0).dumps())
    with pytest.raises(SystemExit, match="would replace the program"):
        main(["show", str(path), "-o", str(path)])
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build -o taken", "cannot write 'taken': A file has that name. Give -o"),
        ("build -o sin.ctnp", "cannot write 'sin.ctnp'"),
        ("show -o absent/picture.DOT", "cannot write 'absent/picture.DOT': No such file"),
        ("build --linker 'cc", "cannot be run: No closing quotation"),
    ],
)
def test_the_command_explains_a_bad_option(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    (tmp_path / "sin.ctnp").write_bytes(program.from_function(jnp.sin, 1.0).dumps())
    with pytest.raises(SystemExit, match=message):
        main([*arguments.split(), "sin.ctnp"])


def test_a_library_that_would_hide_the_c_library_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="libc.so will hide"):
        program.build(program.from_function(jnp.sin, 1.0), tmp_path, name="c")
