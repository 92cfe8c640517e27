"""What compiled programs run on: a pool of threads, and the builtin function through which Python calls them.

The builtin is `call(descriptor, callbacks, *arrays)`, where the descriptor is an int64 array of the entry's address,
the number of threads, and whether to release the GIL. A program's context is (threads, callbacks, descriptor, whether
to stop, the calling thread, when that last looked for signals).
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from cotan._backends import disk_cache
from cotan._backends.cpu import helpers, linker
from cotan._backends.cpu.ir import COLD, Function, define
from cotan._backends.cpu.target import MAX_THREADS, Target, target_for, thread_count

# Offsets in the pool. What different threads write is in different cache lines.
_FIELDS = {"busy": 0, "started": 8, "generation": 128, "open": 136, "function": 144, "arguments": 152, "tasks": 160}
_FIELDS |= {"scratch": 168, "stride": 176, "threads": 184, "active": 256, "sleepers": 384, "mutex": 512, "wake": 640}
_FIELDS |= {"allowed": 192, "recall": 768, "next": 1024}
_POOL_BYTES = 1024 + 128 * MAX_THREADS
_SPINS = 20_000  # a few hundred microseconds, after which an idle worker sleeps
_METH_FASTCALL = 0x80

# Each thread has its own run of tasks, which keeps neighbouring rows on one core, and then helps with the others' runs.
# A worker counts itself as active before it looks whether the job is open; so once the caller has closed the job and
# seen nobody active, every task is done and nobody will touch the job again. Workers that are left over from a
# larger limit on threads sleep until it is raised again, since their spinning would take the others' cores.
_POOL = """
@pool = global [{pool_bytes} x i8] zeroinitializer, align 128
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @sched_yield()

define void @cotan_reset() nounwind {{
  call void @llvm.memset(ptr @pool, i8 0, i64 {header_bytes}, i1 false)
  call i32 @pthread_mutex_init({mutex}, ptr null)
  call i32 @pthread_cond_init({wake}, ptr null)
  call i32 @pthread_cond_init({recall}, ptr null)
  ret void
}}

define internal void @work(i64 %id) nounwind {{
entry:
  %function = load ptr, {function}
  %arguments = load ptr, {arguments}
  %tasks = load i64, {tasks}
  %threads = load i64, {threads}
  %all_scratch = load ptr, {scratch}
  %stride = load i64, {stride}
  %offset = mul i64 %id, %stride
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  br label %run
run:
  %owner = phi i64 [%id, %entry], [%following, %exhausted]
  %after = add i64 %owner, 1
  %scaled = mul i64 %after, %tasks
  %end = udiv i64 %scaled, %threads
  %counter = getelementptr [16 x i64], {next}, i64 %owner
  br label %take
take:
  %task = atomicrmw add ptr %counter, i64 1 monotonic
  %exists = icmp slt i64 %task, %end
  br i1 %exists, label %do, label %exhausted
do:
  call void %function(ptr %arguments, i64 %task, ptr %scratch)
  br label %take
exhausted:
  %wraps = icmp eq i64 %after, %threads
  %following = select i1 %wraps, i64 0, i64 %after
  %finished = icmp eq i64 %following, %id
  br i1 %finished, label %done, label %run
done:
  ret void
}}

define internal ptr @worker(ptr %number) nounwind {{
entry:
  %id = ptrtoint ptr %number to i64
  br label %wait
wait:
  %seen = phi i64 [0, %entry], [%seen, %spin], [%seen, %awake], [%generation, %leave], [0, %recalled]
  %spins = phi i64 [0, %entry], [%more, %spin], [0, %awake], [0, %leave], [0, %recalled]
  %generation = load atomic i64, {generation} acquire, align 8
  %same = icmp eq i64 %generation, %seen
  br i1 %same, label %spin, label %join
spin:
  {pause}
  %more = add i64 %spins, 1
  %patient = icmp slt i64 %more, {spins}
  br i1 %patient, label %wait, label %doze
doze:
  call i32 @pthread_mutex_lock({mutex})
  atomicrmw add {sleepers}, i64 1 seq_cst
  %latest = load atomic i64, {generation} seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait({wake}, {mutex})
  br label %awake
awake:
  atomicrmw sub {sleepers}, i64 1 seq_cst
  call i32 @pthread_mutex_unlock({mutex})
  br label %wait
join:
  atomicrmw add {active}, i64 1 seq_cst
  %open = load atomic i64, {open} seq_cst, align 8
  %wanted = icmp slt i64 %id, %open
  br i1 %wanted, label %help, label %leave
help:
  call void @work(i64 %id)
  br label %leave
leave:
  atomicrmw sub {active}, i64 1 seq_cst
  %allowed = load atomic i64, {allowed} monotonic, align 8
  %kept = icmp slt i64 %id, %allowed
  br i1 %kept, label %wait, label %retire
retire:
  call i32 @pthread_mutex_lock({mutex})
  br label %retired
retired:
  %limit = load atomic i64, {allowed} monotonic, align 8
  %needed = icmp slt i64 %id, %limit
  br i1 %needed, label %recalled, label %rest
rest:
  call i32 @pthread_cond_wait({recall}, {mutex})
  br label %retired
recalled:
  call i32 @pthread_mutex_unlock({mutex})
  br label %wait
}}

define void @cotan_parallel(ptr %context, ptr %function, ptr %arguments, i64 %tasks, ptr %scratch, i64 %stride) {{
entry:
  %handle = alloca [2 x i64]
  %nested = icmp eq ptr %context, null
  br i1 %nested, label %alone, label %count
count:
  %allowed = load i64, ptr %context
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %tasks)
  %one = icmp slt i64 %threads, 2
  br i1 %one, label %alone, label %claim
claim:
  %taken = atomicrmw xchg {busy}, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %compare, label %alone
compare:
  %before = load atomic i64, {allowed} monotonic, align 8
  %unchanged = icmp eq i64 %before, %allowed
  br i1 %unchanged, label %staff, label %announce
announce:
  call i32 @pthread_mutex_lock({mutex})
  store atomic i64 %allowed, {allowed} monotonic, align 8
  call i32 @pthread_mutex_unlock({mutex})
  call i32 @pthread_cond_broadcast({recall})
  br label %staff
alone:
  %task = phi i64 [0, %entry], [0, %count], [0, %claim], [%next_task, %alone]
  call void %function(ptr %arguments, i64 %task, ptr %scratch)
  %next_task = add i64 %task, 1
  %remain = icmp slt i64 %next_task, %tasks
  br i1 %remain, label %alone, label %return
staff:
  %started = load i64, {started}
  %newest = add i64 %started, 1
  %short = icmp slt i64 %newest, %threads
  br i1 %short, label %hire, label %divide
hire:
  %number = inttoptr i64 %newest to ptr
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %number)
  store i64 %newest, {started}
  br label %staff
divide:
  %owner = phi i64 [0, %staff], [%after, %divide]
  %scaled = mul i64 %owner, %tasks
  %start = udiv i64 %scaled, %threads
  %counter = getelementptr [16 x i64], {next}, i64 %owner
  store i64 %start, ptr %counter
  %after = add i64 %owner, 1
  %others = icmp slt i64 %after, %threads
  br i1 %others, label %divide, label %publish
publish:
  store ptr %function, {function}
  store ptr %arguments, {arguments}
  store i64 %tasks, {tasks}
  store ptr %scratch, {scratch}
  store i64 %stride, {stride}
  store i64 %threads, {threads}
  store atomic i64 %threads, {open} release, align 8
  atomicrmw add {generation}, i64 1 seq_cst
  %sleepers = load atomic i64, {sleepers} seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %wake, label %share
wake:
  call i32 @pthread_mutex_lock({mutex})
  call i32 @pthread_mutex_unlock({mutex})
  call i32 @pthread_cond_broadcast({wake})
  br label %share
share:
  call void @work(i64 0)
  store atomic i64 0, {open} seq_cst, align 8
  br label %wait
wait:
  %spins = phi i64 [0, %share], [%more, %spin], [%more, %yield]
  %active = load atomic i64, {active} seq_cst, align 8
  %quiet = icmp eq i64 %active, 0
  br i1 %quiet, label %release, label %spin
spin:
  {pause}
  %more = add i64 %spins, 1
  %patient = icmp slt i64 %more, {spins}
  br i1 %patient, label %wait, label %yield
yield:
  call i32 @sched_yield()
  call i32 @cotan_poll(ptr %context)
  br label %wait
release:
  store atomic i64 0, {busy} release, align 8
  br label %return
return:
  ret void
}}
"""

# A callback or a signal handler that raises leaves its exception set, and the program stops and hands it on.
_PYTHON = """
@format = private constant [3 x i8] c"nn\\00"
@check_in = external global i8
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @pthread_self()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

define internal i32 @stopped(ptr %context) nounwind {{
  %flag = getelementptr ptr, ptr %context, i64 3
  %status = load atomic i32, ptr %flag monotonic, align 4
  ret i32 %status
}}

; Any thread may poll. The caller's also calls `_check_in`, about 15 times a second.
define i32 @cotan_poll(ptr %context) nounwind {{
entry:
  %clock = alloca [2 x i64]
  %status = call i32 @stopped(ptr %context)
  %caller_field = getelementptr ptr, ptr %context, i64 4
  %caller = load ptr, ptr %caller_field
  %thread = call ptr @pthread_self()
  %is_caller = icmp eq ptr %thread, %caller
  %running = icmp eq i32 %status, 0
  %looks = and i1 %is_caller, %running
  br i1 %looks, label %time, label %done
time:
  call i32 @clock_gettime(i32 {monotonic}, ptr %clock)
  %nanoseconds_field = getelementptr i64, ptr %clock, i64 1
  %nanoseconds = load i64, ptr %nanoseconds_field
  %now = or i64 %nanoseconds, {tick}
  %last_field = getelementptr ptr, ptr %context, i64 5
  %last = load i64, ptr %last_field
  store i64 %now, ptr %last_field
  %later = icmp ne i64 %now, %last
  %started = icmp ne i64 %last, 0
  %due = and i1 %later, %started
  br i1 %due, label %look, label %done
look:
  %state = call i32 @PyGILState_Ensure()
  %result = call ptr @PyObject_CallNoArgs(ptr @check_in)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  %found = sext i1 %raised to i32
  call void @PyGILState_Release(i32 %state)
  %flag = getelementptr ptr, ptr %context, i64 3
  store atomic i32 %found, ptr %flag monotonic, align 4
  ret i32 %found
done:
  ret i32 %status
}}

define i32 @cotan_callback(ptr %context, i64 %number, ptr %pointers) nounwind {{
  %earlier = call i32 @stopped(ptr %context)
  %running = icmp eq i32 %earlier, 0
  br i1 %running, label %call, label %stop
stop:
  ret i32 %earlier
call:
  %place = getelementptr ptr, ptr %context, i64 1
  %callbacks = load ptr, ptr %place
  %state = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %callbacks, ptr @format, i64 %number, ptr %pointers)
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %state)
  %failed = icmp eq ptr %result, null
  %status = zext i1 %failed to i32
  ret i32 %status
}}

define ptr @call(ptr %self, ptr %objects, i64 %count) nounwind {{
entry:
  %context = alloca [6 x ptr]
  store [6 x ptr] zeroinitializer, ptr %context
  %caller = call ptr @pthread_self()
  %caller_field = getelementptr ptr, ptr %context, i64 4
  store ptr %caller, ptr %caller_field
  %data = alloca ptr, i64 %count
  br label %unwrap
unwrap:
  %n = phi i64 [0, %entry], [%following, %unwrap]
  %slot = getelementptr ptr, ptr %objects, i64 %n
  %array = load ptr, ptr %slot
  %field = getelementptr i8, ptr %array, i64 {data_field}
  %pointer = load ptr, ptr %field
  %place = getelementptr ptr, ptr %data, i64 %n
  store ptr %pointer, ptr %place
  %following = add i64 %n, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %unwrap, label %ready
ready:
  %descriptor = load ptr, ptr %data
  %program = load ptr, ptr %descriptor
  %threads_field = getelementptr i64, ptr %descriptor, i64 1
  %threads = load i64, ptr %threads_field
  store i64 %threads, ptr %context
  %second = getelementptr ptr, ptr %objects, i64 1
  %callbacks = load ptr, ptr %second
  %callbacks_field = getelementptr ptr, ptr %context, i64 1
  store ptr %callbacks, ptr %callbacks_field
  %descriptor_field = getelementptr ptr, ptr %context, i64 2
  store ptr %descriptor, ptr %descriptor_field
  %buffers = getelementptr ptr, ptr %data, i64 2
  %long_field = getelementptr i64, ptr %descriptor, i64 2
  %long = load i64, ptr %long_field
  %releases = icmp ne i64 %long, 0
  br i1 %releases, label %release, label %run
release:
  %saved = call ptr @PyEval_SaveThread()
  br label %run
run:
  %thread = phi ptr [null, %ready], [%saved, %release]
  %status = call i32 %program(ptr %context, ptr %buffers)
  br i1 %releases, label %restore, label %done
restore:
  call void @PyEval_RestoreThread(ptr %thread)
  br label %done
done:
  %late = call i32 @stopped(ptr %context)
  %either = or i32 %status, %late
  %fine = icmp eq i32 %either, 0
  %result = select i1 %fine, ptr %callbacks, ptr null
  call void @Py_IncRef(ptr %result)
  ret ptr %result
}}
"""


def pool_text(target: Target) -> str:
    """The module that defines `cotan_parallel`, and `cotan_reset`, which must run first in each process."""
    fields = {name: f"ptr getelementptr (i8, ptr @pool, i64 {offset})" for name, offset in _FIELDS.items()}
    pause = "call void @llvm.x86.sse2.pause()" if target.is_x86 else ""
    return _POOL.format(pool_bytes=_POOL_BYTES, header_bytes=_FIELDS["next"], pause=pause, spins=_SPINS, **fields)


def _mark_text() -> str:
    """Records that a part of a timed program has ended.

    Its descriptor goes on with the time of the last mark, the address, length and capacity of a list of (mark, start,
    end), and then each mark's total time and count.
    """
    f = Function()
    clock, descriptor = f.alloca("i64", 2), f(f"load ptr, ptr {f.offset('%context', 2, 'ptr')}")
    last, spans, length, capacity, totals = (f.offset(descriptor, n, "i64") for n in range(3, 8))

    def load(pointer: str) -> str:
        return f.load("i64", 1, pointer)

    f.do(f"call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr {clock})")
    start, end = load(last), f.add(f.mul(load(clock), 10**9), load(f.offset(clock, 8)))
    f.store(end, "i64", 1, last)
    for n, increase in enumerate([f(f"sub i64 {end}, {start}"), "1"]):
        total = f.offset(totals, f.add(f.mul("%mark", 2), n), "i64")
        f.store(f.add(load(total), increase), "i64", 1, total)
    used = load(length)
    with f.when(f(f"icmp slt i64 {used}, {load(capacity)}")):
        for n, value in enumerate(["%mark", start, end]):
            f.store(value, "i64", 1, f.offset(f(f"load ptr, ptr {spans}"), f.add(f.mul(used, 3), n), "i64"))
        f.store(f.add(used, 1), "i64", 1, length)
    return "declare i32 @clock_gettime(i32, ptr)\n" + define("cotan_mark", "ptr %context, i64 %mark", f.body())


def _text(target: Target) -> str:
    # An array's data pointer is its first field.
    return (
        COLD
        + pool_text(target)
        + _PYTHON.format(monotonic=time.CLOCK_MONOTONIC, tick=2**26 - 1, data_field=object.__basicsize__)
        + _mark_text()
    )


class _Method(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class Runtime(NamedTuple):
    call: Callable[..., Any]
    symbols: dict[str, int]
    helpers: dict[tuple[str, Target], bytes]  # object files


class _Caller(threading.local):
    abandoned: threading.Event | None = None  # set once nobody wants what this thread is computing


caller = _Caller()


def _check_in() -> None:
    """Raises to stop a long loop. Signals reach only the main thread, so others have an event."""
    ctypes.pythonapi.PyErr_CheckSignals()
    if caller.abandoned is not None and caller.abandoned.is_set():
        raise KeyboardInterrupt


def _immortal(value: Any) -> Any:
    """Workers may still be running while Python shuts down, so their code is never freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def runtime() -> Runtime:
    """The runtime, compiled or read from the disk cache at its first use."""
    target, exported = target_for("host"), ("cotan_parallel", "cotan_poll", "cotan_callback", "cotan_mark")
    key = linker.cache_key(target, "runtime")
    if (entry := disk_cache.read(key)) is None:
        texts = [_text(target), *map(helpers.helper_text, helpers.usual(target))]
        entry = {}, linker.compile_texts(texts, target, thread_count())
        disk_cache.write(key, *entry)
    imports = {"check_in": id(_immortal(_check_in))}
    library = _immortal(linker.link(entry[1][:1], target, imports, (*exported, "call", "cotan_reset")))
    reset_pool = ctypes.PYFUNCTYPE(None)(library["cotan_reset"])
    reset_pool()
    os.register_at_fork(after_in_child=reset_pool)  # a child has none of the workers, and starts its own
    method = _immortal(_Method(b"call", library["call"], _METH_FASTCALL, None))
    new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    usual = {(name, target): code for name, code in zip(helpers.usual(target), entry[1][1:])}
    return Runtime(new_builtin(ctypes.addressof(method), None, None), {name: library[name] for name in exported}, usual)
