"""Running one program in many processes, which an MPI launcher such as `mpiexec` or `srun` has started."""

import os
from collections.abc import Sequence

from cotan._core.source import with_user_line

__all__ = ["initialize", "is_initialized", "shutdown"]

_initialized = False
# Where launchers say how many processes they started. `mpiexec` may run within a Slurm job, so Slurm comes last.
_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")


def _check_connected() -> None:
    """A process that MPI takes for a job of one must not be one of several, or each would do all the work."""
    name = next((name for name in _LAUNCHED if os.environ.get(name, "").isdecimal()), None)
    if name is not None and int(os.environ[name]) > 1:
        raise RuntimeError(
            with_user_line(
                f"{name} says that this job has {os.environ[name]} processes, but MPI has connected this one to none "
                "of the others. Start them with `srun -K --mpi=pmi2` (`--mpi=pmix` for Open MPI), or with the "
                "`mpiexec` of the MPI that mpi4py uses. To run each process on its own, pass num_processes=1."
            )
        )


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    cluster_detection_method: str | None = None,
    initialization_timeout: int = 300,
    heartbeat_timeout_seconds: int = 100,
    shutdown_timeout_seconds: int = 300,
    coordinator_bind_address: str | None = None,
    slice_index: int | None = None,
    partition_index: int | None = None,
) -> None:
    """Join the other processes of the MPI job. Afterwards `devices()` has one device for each of them.

    The launcher connects the processes, so no argument is needed. `num_processes` and `process_id` are checked against
    MPI's, and the others have no effect. An uncaught error in any process then ends the whole job.
    """
    global _initialized
    if _initialized:
        raise RuntimeError(with_user_line("distributed.initialize should only be called once."))
    try:
        from cotan._parallel import mpi
    except ModuleNotFoundError as error:
        raise ImportError("Several processes need MPI. Install it with `pip install 'cotan[mpi]'`.") from error
    world = mpi.MPI.COMM_WORLD
    if world.size == 1 and num_processes != 1:
        _check_connected()
    if num_processes not in (None, world.size) or process_id not in (None, world.rank):
        raise ValueError(
            with_user_line(
                f"initialize was given process {process_id} of {num_processes}, but for MPI this is process "
                f"{world.rank} of {world.size}. Start the job with `mpiexec -n N python ...`, and pass no arguments."
            )
        )
    mpi.start()
    _initialized = True


def is_initialized() -> bool:
    """Whether this process has joined a job and not left it."""
    return _initialized


def shutdown() -> None:
    """Wait for the other processes, and leave the job. That also happens when the program ends."""
    global _initialized
    if _initialized:
        from cotan._parallel import mpi

        mpi.stop()
        _initialized = False
