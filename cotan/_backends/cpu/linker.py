"""From LLVM text to machine code, and from that to addresses in this process."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from cotan._backends import disk_cache
from cotan._backends.cpu.target import Target

# Held across a fork, so that the child does not inherit LLVM in the middle of something.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_library_numbers = itertools.count()


@functools.cache
def _machine(target: Target, level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


@functools.cache
def _jit(target: Target) -> Any:
    jit = llvm.create_lljit_compiler(_machine(target, 0), use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))  # code must outlive everything that may call it
    return jit


def _promote_variables(module: Any, machine: Any) -> None:
    """Turn stack variables into registers: the one pass that is run on the IR."""
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, builder)
    # `close` would leak the pass manager.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


def compile_text(text: str, target: Target, promote: bool = False, quick: bool = False) -> bytes:
    """An object file. With `quick`, its speed matters less than the time to make it."""
    with lock:
        machine = _machine(target, 0 if quick else 1)
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
            module.verify()  # LLVM may hang or abort on bad IR, whereas this raises
            if promote:
                _promote_variables(module, machine)
            return machine.emit_object(module)


def cache_key(target: Target, description: str) -> str:
    return disk_cache.key_for(f"{target} {llvm.llvm_version_info} {description}")


def shared_object(name: str, target: Target, text: Callable[[], str], quick: bool = False) -> bytes:
    """The object file for a part of the runtime, from the disk cache if it is there."""
    key = cache_key(target, name)
    if (entry := disk_cache.read(key)) is not None:
        return entry[1]
    code = compile_text(text(), target, quick=quick)
    disk_cache.write(key, {}, code)
    return code


def link(code: bytes, target: Target, imports: Mapping[str, int], exports: Sequence[str]) -> Any:
    """Load an object file. The result gives each export's address by name, and the code lives as long as it does."""
    with lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_jit(target), f"cotan{next(_library_numbers)}")
