"""Names that libraries need when they are imported, for features that only XLA's runtime has. Using one is an error."""

from typing import Any, NoReturn

from cotan._core.source import with_user_line


def _refuse(name: str, way_out: str) -> NoReturn:
    raise NotImplementedError(with_user_line(f"{name} needs XLA's runtime, which Cotan does not use. {way_out}"))


class GlobalAsyncCheckpointManagerBase:
    """Writes the shards of arrays that span several hosts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse(type(self).__name__, "Save whole arrays, with Orbax for one.")


class GlobalAsyncCheckpointManager(GlobalAsyncCheckpointManagerBase):
    pass


def get_tensorstore_spec(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("get_tensorstore_spec", "Save whole arrays, with Orbax for one.")


def colocated_python(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("colocated_python", "Call the function in each process.")


colocated_cpu_devices = colocated_python_class = colocated_python
DeviceList = tuple


class ifrt_programs:
    """Programs for a remote XLA runtime."""

    @staticmethod
    def make_plugin_program(*args: Any) -> NoReturn:
        _refuse("ifrt_programs", "Run the program on the machine that has the devices.")
