import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

JOB, GPT = Path(__file__).with_name("mpi_job.py"), Path(__file__).parents[2] / "examples" / "parallel_gpt.py"
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra")
FOUR = pytest.param(4, marks=pytest.mark.slow)


def launch(processes, *args):
    command = [MPIEXEC, "-n", str(processes), sys.executable, *map(str, args)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("processes", [2, FOUR])
@pytest.mark.parametrize("program", ["values", "survival"])
def test_a_job_runs_to_its_end(program, processes):
    job = launch(processes, JOB, program)
    assert (job.returncode, job.stdout.count("fine")) == (0, processes), job.stderr


@pytest.mark.parametrize("processes", [pytest.param(2, marks=pytest.mark.slow), FOUR])
def test_the_gpt_has_the_losses_of_one_device(processes):
    job = launch(processes, GPT, "--mpi", "--steps", 3, "single", "data", "sharded", "tensor", "pipeline")
    assert job.returncode == 0, job.stderr
    single, *others = [list(map(float, line.split()[1:])) for line in job.stdout.splitlines()]
    np.testing.assert_allclose(others, [single] * 4, rtol=2e-5)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", ["a missing file", "Process 1 of 2 failed"]),
        ("killed", ["Killed"]),
        ("leaves", ["different programs", "process 1 has left the job"]),
        ("differs", ["different programs", "all-reduce f32[2]", "all-reduce f32[3]"]),
    ],
)
def test_a_fault_in_one_process_ends_the_job_with_a_message(fault, words):
    job = launch(2, JOB, fault)
    assert job.returncode != 0 and all(word in job.stdout + job.stderr for word in words), job.stderr


def test_processes_that_the_launcher_did_not_connect_are_refused():
    script = """
import cotan, pytest
with pytest.raises(RuntimeError, match="SLURM_NTASKS says that this job has 2 processes.*srun -K --mpi=pmi2"):
    cotan.distributed.initialize()
cotan.distributed.initialize(num_processes=1)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"SLURM_NTASKS": "2"}, check=True, timeout=200)
