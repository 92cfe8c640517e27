"""The simulator finds the faults that it is there to find, when they are planted in real kernels."""

import numpy as np
import pytest
from simulated_gpu import only_simulated, simulator
from simulated_gpu.machine import Machine, lowered
from simulated_gpu.programs import PROGRAMS

pytestmark = only_simulated


def machine_for(name):
    function, args, _ = PROGRAMS[name]()
    return Machine(lowered(function, *args), args)


@pytest.mark.parametrize("name", ["softmax of short rows", "transpose", "loop with a shared time"])
def test_missing_barriers(name):
    machine = machine_for(name)
    machine.module = simulator.Module(machine.plan.ptx.replace("bar.sync \t0;", ""))
    with pytest.raises(simulator.Fault, match="races with another thread's"):
        machine.run(machine.plan.steps)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda address, nbytes: (address, nbytes - 1), "out of bounds"),
        (lambda address, nbytes: (address + 4, nbytes), "misaligned"),
    ],
)
def test_bad_addresses(change, message):
    machine = machine_for("vectors")
    (launch,) = machine.plan.steps
    allocations = [change(machine.bytes(x).ctypes.data, x.nbytes) for x in launch.buffers]
    with pytest.raises(simulator.Fault, match=message):
        machine.module.launch(launch.kernel, launch.blocks, launch.threads, [x for x, _ in allocations], allocations)


_KERNEL = """.visible .entry k(.param .u64 k_param_0)
{
	ld.param.b64 	%rd1, [k_param_0];
	mov.u32 	%r1, %tid.x;
	mov.u32 	%r2, %ctaid.x;
	setp.eq.b32 	%p1, %r1, 5;
	BODY
$L__END:
	ret;
}
"""


@pytest.mark.parametrize(
    "body, message",
    [
        ("@%p1 bra $L__END;\nbar.sync 0;", "others never reach"),
        ("@%p1 bra $L__END;\nshfl.sync.bfly.b32 %r3, %r1, 1, 31, -1;", "others never reach"),
        ("st.global.b32 [%rd1], %r1;", "different values"),
        ("ld.global.b32 %r3, [%rd1];\nbar.sync 0;\n@!%p1 bra $L__END;\nst.global.b32 [%rd1], 7;", "races"),
    ],
)
def test_threads_that_do_not_keep_together(body, message):
    memory = np.zeros(1, np.int32)
    with pytest.raises(simulator.Fault, match=message):
        simulator.Module(_KERNEL.replace("BODY", body)).launch(
            "k", 2, 32, [memory.ctypes.data], [(memory.ctypes.data, 4)]
        )
