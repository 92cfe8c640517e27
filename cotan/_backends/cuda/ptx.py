"""From LLVM text to PTX, which the driver turns into machine code for its card."""

import functools
from typing import Any

import llvmlite.binding as llvm

from cotan._backends import disk_cache
from cotan._backends.cpu import linker
from cotan._backends.cuda.plan import Gpu

_TRIPLE = "nvptx64-nvidia-cuda"


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # These passes, which no CPU runs, take most of the time on a long kernel and gain nothing after `ptxas`.
    llvm.set_option("cotan", "-opt-disable=slsr,nary-reassociate,load-store-vectorizer")


@functools.cache
def _machine(gpu: Gpu) -> Any:
    """PTX 8.1 is the oldest, and so the one that most drivers take, in which arguments can fill more than 4 KB."""
    _initialise()
    version = "+ptx81" if gpu.capability <= 90 else ""  # later targets need later versions, which LLVM then chooses
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=f"sm_{gpu.capability}", features=version, opt=1)


@functools.lru_cache(maxsize=512)
def compile_text(text: str, gpu: Gpu) -> str:
    key = disk_cache.key_for(f"{gpu} {llvm.llvm_version_info} {text}")
    if (entry := disk_cache.read(key)) is not None:
        return entry[1][0].decode()
    with linker.lock:
        machine = _machine(gpu)
        header = f'target triple = "{_TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
        with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
            module.verify()  # LLVM may hang or abort on bad IR, whereas this raises
            ptx = machine.emit_assembly(module)
    disk_cache.write(key, {}, [ptx.encode()])
    return ptx
