"""From LLVM text to machine code, and from that to addresses in this process."""

import collections
import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from cotan._backends import disk_cache
from cotan._backends.cpu.ir import COLD, VARIABLES
from cotan._backends.cpu.target import Target

# Held across a fork, so that the child does not inherit LLVM in the middle of something.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
# An interrupted compilation may leave a thread inside LLVM, and two threads must not share a machine.
_machine_locks: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)
_library_numbers = itertools.count()
_LIBRARIES_PER_LOADER = 256


@functools.cache
def _machine(target: Target, level: int, thread: int = 0) -> Any:
    """LLVM's description of the target. Each thread that compiles needs its own."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if target.is_x86:
        # This pass, which avoids store-forwarding stalls, ends the process on a copy made from half of a masked load.
        llvm.set_option("cotan", "-x86-disable-avoid-SFB")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


@functools.lru_cache(maxsize=4)
def _jit(target: Target, generation: int) -> Any:
    """A loader keeps some kilobytes for every library that it has ever had, so each serves only a few hundred."""
    return llvm.create_lljit_compiler(_machine(target, 0), use_jit_link=True)


class Library(dict[str, int]):
    """The address of each export, by name. The code lives as long as this does, and so do the libraries in `needs`."""

    def __init__(self, tracker: Any, jit: Any, exports: Sequence[str]) -> None:
        super().__init__({name: tracker[name] for name in exports})
        self.needs: list[Library] = []
        # The tracker must go before its loader, and neither at exit, when other threads may still be running the code.
        weakref.finalize(self, lambda tracker, jit: tracker.close(), tracker, jit).atexit = False


def _promote_variables(module: Any, machine: Any) -> None:
    """Turn stack variables into registers: the one pass that is run on the IR."""
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, builder)
    # `close` would leak the pass manager.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


def _object_file(text: str, target: Target, machine: Any) -> bytes:
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()  # LLVM may hang or abort on bad IR, whereas this raises
        if VARIABLES in text:
            _promote_variables(module, machine)
        # `emit_object` would hold llvmlite's one lock. Modules in contexts of their own do not need it.
        library = llvm.ffi.lib
        with llvm.ffi.OutputString() as error:
            if not (code := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
                raise RuntimeError(str(error))
        try:
            return ctypes.string_at(library.LLVMPY_GetBufferStart(code), library.LLVMPY_GetBufferSize(code))
        finally:
            library.LLVMPY_DisposeMemoryBuffer(code)


def compile_texts(texts: Sequence[str], target: Target, threads: int = 1) -> list[bytes]:
    """An object file for each module."""
    results: list[Any] = [None] * len(texts)
    waiting = iter(sorted(range(len(texts)), key=lambda n: -len(texts[n])))

    def work(thread: int) -> None:
        for n in waiting:
            try:
                with _machine_locks[thread]:
                    results[n] = _object_file(
                        texts[n], target, _machine(target, 0 if texts[n].startswith(COLD) else 1, thread)
                    )
            except Exception as error:
                results[n] = error

    with lock:
        others = [threading.Thread(target=work, args=(n,)) for n in range(1, min(threads, len(texts)))]
        for thread in others:
            thread.start()
        try:
            work(0)
        finally:
            collections.deque(waiting, 0)  # after an interrupt, start nothing more
            for thread in others:
                thread.join()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def cache_key(target: Target, description: str) -> str:
    return disk_cache.key_for(f"{target} {llvm.llvm_version_info} {description}")


def link(objects: Sequence[bytes], target: Target, imports: Mapping[str, int], exports: Sequence[str]) -> Library:
    """Load object files."""
    with lock:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        jit = _jit(target, number // _LIBRARIES_PER_LOADER)
        return Library(builder.link(jit, f"cotan{number}"), jit, exports)
