"""Code for AArch64, run under QEMU. Debian's `gcc-aarch64-linux-gnu` and `qemu-user` have what it needs."""

import shutil
import subprocess

import numpy as np
import pytest
import random_programs

import cotan
import cotan.numpy as jnp
from cotan import program
from cotan._core import config

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(not all(map(shutil.which, [COMPILER, EMULATOR])), reason="needs QEMU and a compiler")
MAIN = """
#include <stdio.h>
#include "tested.h"
_Alignas(64) char {arrays};
int main(void) {{ return {reads} || tested_run({pointers}) || {writes}; }}
"""


def emulated_and_expected(function, args, folder):
    with config.interpret(True):
        expected = [np.asarray(x) for x in cotan.jit(function)(*args)]
    program.build(program.from_function(function, *args), folder, name="tested", cpu="neoverse-n1", threads=2)
    sizes = [x.nbytes for x in (*args, *expected)]
    source = MAIN.format(
        arrays=", ".join(f"a{n}[{size + 1}]" for n, size in enumerate(sizes)),
        reads=" || ".join(f"fread(a{n}, 1, {sizes[n]}, stdin) != {sizes[n]}" for n in range(len(args))),
        pointers=", ".join(f"(void *)a{n}" for n in range(len(sizes))),
        writes=" || ".join(f"fwrite(a{n}, 1, {sizes[n]}, stdout) != {sizes[n]}" for n in range(len(args), len(sizes))),
    )
    (folder / "main.c").write_text(source)
    subprocess.run([COMPILER, "main.c", "tested.o", "-static", "-pthread", "-lm"], cwd=folder, check=True)
    given = b"".join(x.tobytes() for x in args)
    output = subprocess.run([EMULATOR, "a.out"], cwd=folder, input=given, stdout=subprocess.PIPE, check=True).stdout
    parts = np.split(np.frombuffer(output, np.uint8), np.cumsum(sizes[len(args) : -1]))
    return [(np.frombuffer(part.tobytes(), x.dtype).reshape(x.shape), x) for part, x in zip(parts, expected)]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 200))])
def test_random_programs(seed, tmp_path):
    with cotan.enable_x64(True):
        for ours, theirs in emulated_and_expected(*random_programs.make(seed), tmp_path):
            np.testing.assert_array_equal(ours.astype(complex), theirs.astype(complex))


def test_functions_products_and_random_numbers(tmp_path):
    def function(x):
        small, key = (x * 20).astype("int8"), cotan.random.key(x[0, 0].astype("int32"))
        products = [jnp.matmul(small, y, preferred_element_type="int32") for y in (small[0], small.T)]
        functions = [f(x) for f in (jnp.exp, jnp.tanh, jnp.sin, cotan.lax.erf, cotan.nn.softmax, jnp.sort, jnp.cumsum)]
        return [*functions, *products, x @ x.T, jnp.log(abs(x)), cotan.random.normal(key, (99,)), jnp.fft.fft(x)]

    x = np.random.default_rng(0).normal(size=(70, 100)).astype("float32")
    for ours, theirs in emulated_and_expected(function, [x], tmp_path):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max() * (theirs.dtype != "int32"))
