"""Programs for machines that have no Python: an object file, a shared library and a C header."""

import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from cotan._backends.cpu import standalone
from cotan._backends.cpu.executable import Lowering
from cotan._backends.cpu.target import Target, named_target, target_for
from cotan._core import config
from cotan._core.files import replacing
from cotan.program._header import header, identifier
from cotan.program._options import CompileOptions
from cotan.program._reading import as_program
from cotan.program._running import compiling
from cotan.program._types import largest_byte

_SYSTEM_LIBRARIES = ("c", "m", "pthread", "gcc", "gcc_s")


class Built(NamedTuple):
    """The files that `build` wrote. `library` is None if there was no linker for the processor."""

    header: Path
    object: Path
    library: Path | None


def _default_linker(target: Target) -> str:
    architecture = target.triple.partition("-")[0]
    is_native = target_for("host").triple.startswith(architecture)
    return os.environ.get("CC", "").strip() or "cc" if is_native else f"{architecture}-linux-gnu-gcc"


def _link(linker: str, code: Path, library: Path) -> None:
    # The library is never unloaded, because its idle threads are still inside it.
    options = ["-shared", f"-Wl,-soname,{library.name}", "-Wl,-z,nodelete", "-Wl,-z,defs", "-pthread"]
    way_out = "Name a C compiler for this processor as the linker."
    try:
        command = [*shlex.split(linker), *options, "-o", str(library), str(code), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise RuntimeError(f"The linker {linker!r} cannot be run: {cause}. {way_out}") from error
    if done.returncode or not library.exists():
        raise RuntimeError(f"The linker {linker!r} failed. {way_out} It said:\n{done.stderr.strip()}")


def build(
    p: Any,
    directory: str | os.PathLike[str],
    *,
    name: str | None = None,
    cpu: str = "host",
    threads: int | None = None,
    linker: str | None = None,
) -> Built:
    """Write `NAME.h`, `NAME.o` and `libNAME.so`, whose function `NAME_run` runs a program with only the C library.

    `p` is a `Program`, an `Exported`, or the bytes or the path of a stored one. `name` is by default the file's
    or else the program's. `cpu` and `threads` are as in `CompileOptions`, and `linker` is a C compiler's command.
    """
    options, target, is_path = CompileOptions(cpu, threads), named_target(cpu), isinstance(p, (str, os.PathLike))
    name, p = name or (Path(p).stem if is_path else None), as_program(p)
    name, command = identifier(name or p.name), linker or _default_linker(target)
    if name in _SYSTEM_LIBRARIES:
        warnings.warn(f"With -L, lib{name}.so will hide the system's own. Give the build another name.", stacklevel=2)
    with compiling(p), config.num_threads(options.threads or config.settings.cotan_num_threads):
        lowering = Lowering(p.jaxpr, (), target)
        code = standalone.object_file(lowering, name, list(map(largest_byte, p.jaxpr.in_avals)))
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, file) for file in (f"{name}.h", f"{name}.o", f"lib{name}.so")]
        files[0].write_text(header(p, name, lowering.plan.variables, target.cpu))
        files[1].write_bytes(code)
        if linker or shutil.which(shlex.split(command)[0]):
            _link(command, *files[1:])
        else:
            message = f"There is no shared library, because {command} is not installed. Install it, or name a linker."
            warnings.warn(message, stacklevel=2)
        # Nothing in the directory changes until every file has been made.
        Path(directory).mkdir(parents=True, exist_ok=True)
        for file in files:
            if file.exists():
                with open(file, "rb") as source, replacing(Path(directory, file.name)) as copy:
                    shutil.copyfileobj(source, copy)
                    os.fchmod(copy.fileno(), file.stat().st_mode)
            else:
                Path(directory, file.name).unlink(missing_ok=True)  # an older one would not match the header
        made: Any = [Path(directory, file.name) if file.exists() else None for file in files]
    return Built(*made)
