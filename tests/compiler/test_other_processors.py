"""Code for processors that the tests may not be running on: LLVM accepts it, and picks the intended instructions."""

import subprocess
import sys

import pytest

# LLVM ends the process when it meets an instruction that it cannot select.
SOURCE = """
import sys
import llvmlite.binding as llvm
import cotan, cotan.numpy as jnp, random_programs
from cotan._backends.cpu import executable, helpers, runtime
from cotan._backends.cpu.target import Target

triple, cpu, features, width = sys.argv[1:]
target = Target(triple, cpu, features, int(width), 32)
executable.target_for = lambda _: target
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=1, reloc="pic")

def products(x):
    square = lambda dtype, result: jnp.matmul(x.astype(dtype), x.astype(dtype).T, preferred_element_type=result)
    return square("bfloat16", "float32"), square("int8", "int32"), jnp.exp(x @ x), jnp.exp(x.astype("float64"))

def on_bytes(x, v):
    return jnp.matmul(x, v, preferred_element_type="int32")

texts = [runtime._text(target)]
with cotan.enable_x64(True):
    matrix = jnp.ones((100, 512), "int8")
    programs = [(products, [jnp.ones((100, 100), "float32")]), (on_bytes, [matrix, matrix[0]])]
    for function, args in [*programs, *map(random_programs.make, range(12))]:
        module = executable.Lowering(cotan.make_jaxpr(function)(*args)).module
        texts += [module.text(), *map(helpers.helper_text, module.helpers)]
for text in dict.fromkeys(texts):
    module = llvm.parse_assembly(f'target triple = "{triple}"\\n' + text)
    module.verify()
    print(machine.emit_assembly(module))
"""
AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"


@pytest.mark.parametrize(
    "processor, instructions",
    [
        (
            ("x86_64-unknown-linux-gnu", "znver5", AVX512, "64"),
            ["vdpbf16ps", "vscalefps", "vscalefpd", "zmm", "vpdpwssd"],
        ),
        (("aarch64-unknown-linux-gnu", "neoverse-n1", "", "16"), ["fmla", "sdot"]),
    ],
)
def test_code_for(processor, instructions, request):
    command = [sys.executable, "-c", SOURCE, *processor]
    done = subprocess.run(command, cwd=request.config.rootpath / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert [name for name in instructions if name not in done.stdout] == []


# Half of each mask is known to be full, which makes that half a plain copy of a size that LLVM has forgotten.
SPLIT_COPIES = """
import cotan, cotan.numpy as jnp, numpy as np
from cotan._backends.cpu import executable, linker
from cotan._backends.cpu.target import named_target

target = named_target("haswell")._replace(vector_bytes=64)
executable.target_for = lambda _: target
for widths in (0, 1), (1, 0):
    program = cotan.make_jaxpr(lambda x: jnp.pad(x, widths, constant_values=3))(np.ones(15, "float32"))
    linker.compile_texts([executable.Lowering(program).module.text()], target)
"""


def test_masked_loads_wider_than_a_register_compile():
    done = subprocess.run([sys.executable, "-c", SPLIT_COPIES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
