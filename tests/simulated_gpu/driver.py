"""NVIDIA's driver, simulated behind its C interface, so that the real `cuda-bindings` call it.

It follows the driver API's manual at its least forgiving. Work runs only when something waits for it, so a missing wait
gives stale data; new memory holds rubbish; and an access outside a live allocation is a fault.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import subprocess
import tempfile
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

from simulated_gpu import simulator

Status = cu.CUresult
C_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "z": c_size_t, "s": c_char_p}
lock = threading.Condition()
machine = None
_functions, _handles, _numbers = {}, {}, itertools.count(0x1000, 16)
_thread = threading.local()


class Refusal(Exception):
    """An error status that a correct program may meet."""


class Machine:
    """`calls` counts the calls of each function, and `faults` has each misuse."""

    def __init__(self, count=1, memory=1 << 30, version=13000, capability=90):
        self.count, self.memory, self.version, self.capability = count, memory, version, capability
        self.calls, self.faults, self.refused = collections.Counter(), [], {}
        self.is_started = False
        self.contexts = [SimpleNamespace(ordinal=n, allocations={}, pools=[]) for n in range(count)]
        self.context_handles = [new("context", context) for context in self.contexts]
        self.streams = []


def new(kind, value):
    _handles[number := next(_numbers)] = kind, value
    return number


def get(kind, handle):
    assert _handles.get(handle, [None])[0] == kind, f"{handle} is not a live {kind}"
    return _handles[handle][1]


def destroy(kind, handle):
    get(kind, handle)
    del _handles[handle]


def store(pointer, value, kind=c_void_p):
    kind.from_address(pointer).value = value


def guarded(name, function, failure):
    """A function as C sees it: it gives a status, and lets no exception out."""

    def call(*args):
        with lock:
            machine.calls[name] += 1
            try:
                return machine.refused.get(name) or function(*args) or 0
            except Refusal as refusal:
                return refusal.args[0]
            except BaseException as error:
                error.add_note(f"in {name}")
                machine.faults.append(error)
                return failure

    return call


def exported(prototype):
    def register(function):
        def checked(*args):
            if not machine.is_started and function.__name__ not in ("cuInit", "cuDriverGetVersion"):
                raise Refusal(Status.CUDA_ERROR_NOT_INITIALIZED)
            return function(*args)

        call = guarded(function.__name__, checked, Status.CUDA_ERROR_UNKNOWN)
        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *[C_TYPES[letter] for letter in prototype])(call)
        return function

    return register


@ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_int, c_uint64, c_void_p)
def _find(name, result, version, flags, status):
    function = _functions.get(name.decode())
    store(result, function and ctypes.cast(function, c_void_p).value)
    return 0


@functools.cache
def _load_library():
    """The bindings ask `libcuda.so.1` for every function through one, which is all that this library has."""
    if shutil.which("cc") is None:
        pytest.skip("the simulated driver needs a C compiler")
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        pytest.skip("this process has loaded a real driver")
    source = """int (*find)(char *, void *, int, long, void *);
    int cuGetProcAddress_v2(char *a, void *b, int c, long d, void *e) { return find(a, b, c, d, e); }"""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        c_void_p.in_dll(ctypes.CDLL(path), "find").value = ctypes.cast(_find, c_void_p).value


@contextlib.contextmanager
def installed(**hardware):
    global machine
    _load_library()
    outer, machine = machine, Machine(**hardware)
    try:
        yield machine
        with lock:
            for stream in machine.streams:
                stream.finish()
    finally:
        faults, machine = machine.faults, outer or machine
        if faults:
            raise faults[0]


# Devices and contexts


@exported("p")
def cuDriverGetVersion(version):
    store(version, machine.version, c_int)


@exported("u")
def cuInit(flags):
    assert flags == 0
    machine.is_started = machine.count > 0
    return 0 if machine.count else Status.CUDA_ERROR_NO_DEVICE


@exported("p")
def cuDeviceGetCount(count):
    store(count, machine.count, c_int)


@exported("pi")
def cuDeviceGet(device, ordinal):
    store(device, machine.contexts[ordinal].ordinal, c_int)


@exported("pii")
def cuDeviceGetName(name, length, device):
    ctypes.memmove(name, b"Simulated GPU\0", min(length, 14))


@exported("pii")
def cuDeviceGetAttribute(value, attribute, device):
    name = cu.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
    store(value, {"MAJOR": machine.capability // 10, "MINOR": machine.capability % 10}[name], c_int)


@exported("pi")
def cuDeviceTotalMem(nbytes, device):
    store(nbytes, machine.memory)


@exported("pi")
def cuDevicePrimaryCtxRetain(context, device):
    store(context, machine.context_handles[device])


@exported("p")
def cuCtxPushCurrent(context):
    vars(_thread).setdefault("contexts", []).append(get("context", context))


@exported("p")
def cuCtxPopCurrent(context):
    _thread.contexts.pop()


def current():
    assert getattr(_thread, "contexts", None), "no context is current"
    return _thread.contexts[-1]


# Streams and events


class Stream:
    def __init__(self, context):
        self.context, self.waiting, self.done, self.capture = context, collections.deque(), 0, None
        machine.streams.append(self)

    @property
    def position(self):
        return self.done + len(self.waiting)

    def add(self, name, work, capturable=True):
        """Queue work, or record it if the stream is capturing."""
        assert capturable or self.capture is None, f"{name} is not allowed during capture"
        (self.waiting if self.capture is None else self.capture).append((name, work))

    def finish(self, position=None):
        position = self.position if position is None else position
        while self.done < position:
            first = self.waiting[0]
            try:
                first[1]()
            finally:
                if self.waiting and self.waiting[0] is first:  # another thread may have run it while this one waited
                    self.waiting.popleft()
                    self.done += 1


def stream_of(handle):
    stream = get("stream", handle)
    assert stream.context is current(), "the stream belongs to another context"
    return stream


@exported("pu")
def cuStreamCreate(stream, flags):
    assert flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING
    store(stream, new("stream", Stream(current())))


@exported("p")
def cuStreamSynchronize(handle):
    assert stream_of(handle).capture is None, "a stream cannot be waited for during capture"
    stream_of(handle).finish()


@exported("")
def cuCtxSynchronize():
    for stream in machine.streams:
        if stream.context is current():
            assert stream.capture is None, "a context cannot be waited for during capture"
            stream.finish()


@exported("pu")
def cuEventCreate(event, flags):
    store(event, new("event", SimpleNamespace(context=current(), stream=None, position=0)))


@exported("pp")
def cuEventRecord(handle, stream):
    event, stream = get("event", handle), stream_of(stream)
    assert event.context is stream.context and stream.capture is None
    event.stream, event.position = stream, stream.position


@exported("p")
def cuEventSynchronize(handle):
    event = get("event", handle)
    event.stream.finish(event.position)


@exported("p")
def cuEventQuery(handle):
    event = get("event", handle)
    return Status.CUDA_ERROR_NOT_READY if event.stream.done < event.position else 0


@exported("ppu")
def cuStreamWaitEvent(stream, handle, flags):
    event = get("event", handle)
    if stream == 1:  # the legacy default stream, on which a test's consumer reads at once
        event.stream.finish(event.position)
    else:
        get("stream", stream).add("wait", functools.partial(event.stream.finish, event.position), capturable=False)


# Memory


def view(context, address, nbytes, alignment=1):
    """The bytes at a device address, which must lie in one live allocation."""
    assert address % alignment == 0, f"{address:#x} is not aligned to {alignment} bytes"
    for start, memory in context.allocations.items():
        if start <= address and address + nbytes <= start + memory.size:
            return memory[address - start :][:nbytes]
    raise AssertionError(f"{nbytes} bytes at {address:#x} are not in a live allocation of GPU {context.ordinal}")


def rubbish(nbytes):
    """Memory whose address is aligned to 256 bytes and no more."""
    memory = np.full(nbytes + 512, 0xFF, np.uint8)
    return memory[(256 - memory.ctypes.data) % 512 :][:nbytes]


@exported("pp")
def cuMemPoolCreate(pool, pointer):
    properties = cu.CUmemPoolProps(_ptr=pointer)
    assert properties.allocType == cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    assert properties.location.type == cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    context = machine.contexts[properties.location.id]
    context.pools.append(SimpleNamespace(context=context, used={}, spare={}, threshold=0, held=0, peak=0))
    context.pools[-1].readers = {context.ordinal}
    store(pool, new("pool", context.pools[-1]))


@exported("pip")
def cuMemPoolSetAttribute(pool, attribute, value):
    assert attribute == cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    get("pool", pool).threshold = c_uint64.from_address(value).value


@exported("pii")
def cuDeviceCanAccessPeer(result, device, peer):
    store(result, device != peer, c_int)


@exported("ppz")
def cuMemPoolSetAccess(pool, pointer, count):
    access = cu.CUmemAccessDesc(_ptr=pointer)
    assert count == 1 and access.flags == cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    assert access.location.type == cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    get("pool", pool).readers.add(access.location.id)


def _held(pool):
    return max(sum(memory.size for memory in pool.used.values()), min(pool.held, pool.threshold))


@exported("pip")
def cuMemPoolGetAttribute(handle, attribute, value):
    pool, name = get("pool", handle), cu.CUmemPool_attribute(attribute).name.removeprefix("CU_MEMPOOL_ATTR_")
    store(value, {"RESERVED_MEM_CURRENT": _held(pool), "RESERVED_MEM_HIGH": pool.peak}[name], c_uint64)


@exported("pz")
def cuMemPoolTrimTo(pool, kept):
    get("pool", pool).held = kept


@exported("pp")
def cuMemGetInfo(free, total):
    store(free, machine.memory - sum(map(_held, current().pools)))
    store(total, machine.memory)


@exported("pzpp")
def cuMemAllocFromPoolAsync(result, nbytes, pool, stream):
    pool, stream = get("pool", pool), stream_of(stream)
    assert nbytes and pool.context is stream.context
    if (needed := nbytes + sum(memory.size for memory in pool.used.values())) > machine.memory:
        raise Refusal(Status.CUDA_ERROR_OUT_OF_MEMORY)
    spare = pool.spare.get((stream, nbytes))  # what a stream has freed, it may have again at once
    memory = spare.pop() if spare else rubbish(nbytes)
    pool.used[address := memory.ctypes.data] = memory
    pool.held, pool.peak = max(pool.held, needed), max(pool.peak, needed)

    def begin():
        memory[:] = 0xFF
        pool.context.allocations[address] = memory

    stream.add("allocate", begin, capturable=False)
    store(result, address)


@exported("zp")
def cuMemFreeAsync(address, stream):
    stream = stream_of(stream)
    [pool] = [pool for pool in stream.context.pools if address in pool.used]
    memory = pool.used.pop(address)
    pool.spare.setdefault((stream, memory.size), []).append(memory)
    stream.add("free", lambda: stream.context.allocations.pop(address), capturable=False)


def _copy(stream, target, source, nbytes, capturable):
    """Each end is (context, address), with None for the host."""

    def copy():
        for context, address in target, source:
            if context is not None:
                view(context, address, nbytes)
        ctypes.memmove(target[1], source[1], nbytes)

    assert nbytes
    stream_of(stream).add("copy", copy, capturable)


@exported("zpzp")
def cuMemcpyHtoDAsync(target, source, nbytes, stream):
    _copy(stream, (current(), target), (None, source), nbytes, False)


@exported("pzzp")
def cuMemcpyDtoHAsync(target, source, nbytes, stream):
    _copy(stream, (None, target), (current(), source), nbytes, False)


@exported("zzzp")
def cuMemcpyDtoDAsync(target, source, nbytes, stream):
    _copy(stream, (current(), target), (current(), source), nbytes, True)


@exported("zpzpzp")
def cuMemcpyPeerAsync(target, target_context, source, source_context, nbytes, stream):
    _copy(stream, (get("context", target_context), target), (get("context", source_context), source), nbytes, False)


@exported("zuzp")
def cuMemsetD8Async(address, value, count, stream):
    context = current()
    stream_of(stream).add("fill", lambda: view(context, address, count).fill(value & 0xFF))


# Kernels


@functools.lru_cache(64)
def _module(ptx):
    return simulator.Module(ptx)


@exported("ps")
def cuModuleLoadData(module, image):
    ptx = image.decode()
    assert int(ptx.split(".target sm_")[1].split()[0]) <= machine.capability, "the PTX is for a newer GPU"
    store(module, new("module", SimpleNamespace(context=current(), ptx=ptx, is_loaded=True)))


@exported("p")
def cuModuleUnload(module):
    get("module", module).is_loaded = False
    destroy("module", module)


@exported("pps")
def cuModuleGetFunction(function, module, name):
    module, name = get("module", module), name.decode()
    count = module.ptx.split(f".entry {name}(")[1].split(")")[0].count(".param")
    store(function, new("function", SimpleNamespace(module=module, name=name, count=count)))


def _kernel(handle, grid, block, shared, parameters, extra):
    function = get("function", handle)
    assert function.module.context is current() and not extra and shared == 0
    assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024 and (*grid[1:], *block[1:]) == (1, 1, 1, 1)
    pointers = (c_void_p * function.count).from_address(parameters or 0)
    args = [c_uint64.from_address(pointer).value for pointer in pointers]  # they are copied before the call returns

    def run():
        assert function.module.is_loaded, "the module was unloaded before its kernel ran"
        live = [(start, memory.size) for start, memory in function.module.context.allocations.items()]
        _module(function.module.ptx).launch(function.name, grid[0], block[0], args, live)

    return function.name, run


@exported("puuuuuuuppp")
def cuLaunchKernel(function, *args):
    shared, stream, parameters, extra = args[6:]
    stream_of(stream).add(*_kernel(function, args[:3], args[3:6], shared, parameters, extra))


# Graphs. Cotan's are chains, so a graph is a list of nodes, and a node is a list of pieces of work.


@exported("pu")
def cuGraphCreate(graph, flags):
    assert flags == 0
    store(graph, new("graph", {}))


@exported("p")
def cuGraphDestroy(graph):
    destroy("graph", graph)


@exported("pi")
def cuStreamBeginCapture(handle, mode):
    stream = stream_of(handle)
    assert stream.capture is None
    stream.capture = []


@exported("pp")
def cuStreamEndCapture(handle, graph):
    stream = stream_of(handle)
    assert stream.capture is not None
    store(graph, new("graph", {None: stream.capture}))
    stream.capture = None


def _add_node(result, handle, dependencies, count, work):
    graph = get("graph", handle)
    after = list((c_void_p * count).from_address(dependencies)) if count else []
    assert after == list(graph)[-1:], "a node must follow the one before it"
    graph[node := new("node", handle)] = work
    store(result, node)


def _kernel_node(pointer):
    node = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=pointer)
    grid, block = (node.gridDimX, node.gridDimY, node.gridDimZ), (node.blockDimX, node.blockDimY, node.blockDimZ)
    return [_kernel(int(node.func), grid, block, node.sharedMemBytes, node.kernelParams, node.extra)]


def _child(handle):
    return [work for node in get("graph", handle).values() for work in node]


@exported("pppzp")
def cuGraphAddKernelNode(node, graph, dependencies, count, parameters):
    _add_node(node, graph, dependencies, count, _kernel_node(parameters))


@exported("pppzp")
def cuGraphAddChildGraphNode(node, graph, dependencies, count, child):
    _add_node(node, graph, dependencies, count, _child(child))


@exported("ppz")
def cuGraphInstantiateWithFlags(executable, graph, flags):
    store(executable, new("executable", dict(get("graph", graph))))


def _update(handle, node, work):
    executable = get("executable", handle)
    get("graph", get("node", node))  # the graph that the node came from must still exist
    if [name for name, _ in executable[node]] != [name for name, _ in work]:
        raise Refusal(Status.CUDA_ERROR_INVALID_VALUE)
    executable[node] = work


@exported("ppp")
def cuGraphExecKernelNodeSetParams(executable, node, parameters):
    _update(executable, node, _kernel_node(parameters))


@exported("ppp")
def cuGraphExecChildGraphNodeSetParams(executable, node, child):
    _update(executable, node, _child(child))


@exported("pp")
def cuGraphLaunch(executable, stream):
    for node in get("executable", executable).values():
        for name, work in node:
            stream_of(stream).add(name, work, capturable=False)


@exported("p")
def cuGraphExecDestroy(executable):
    destroy("executable", executable)
