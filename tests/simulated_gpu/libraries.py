"""NVIDIA's libraries, simulated behind their C interfaces with NumPy and SciPy, by the rules in their manuals.

Prototypes and constants come from the runtime; `tests/cuda/against_vendor.py` compares those with NVIDIA's headers.
"""

import collections
import ctypes
import functools
import math
import re
from ctypes import c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from types import SimpleNamespace

import numpy as np
import scipy.linalg

from cotan._backends.cuda.runtime.libraries import binding, cublas, cufft, cusolver, nccl
from cotan.lax._opaque import Foreign
from simulated_gpu import driver
from simulated_gpu.driver import current, destroy, get, new, store, stream_of, view

LIBRARIES = cublas.library, cufft.library, cusolver.solver, cusolver.blas, cusolver.sparse, nccl.library
_DTYPES = {number: name for name, (_, number) in binding.DATA_TYPES.items()}
_WORKSPACE = 1024  # bytes that each routine asks for, and overwrites
_INTERNAL_ERROR = 14


@functools.cache
def load(name):
    [library] = [library for library in LIBRARIES if library.name == name]
    functions = {}
    for function, prototype in (library.prototypes | {"cublasGemmEx": "piiiiippiipiippiiii"}).items():
        kind = ctypes.CFUNCTYPE(c_int, *[binding.C_TYPES[letter] for letter in prototype])
        functions[function] = kind(
            driver.guarded(function, globals().get(function) or _typed(function), _INTERNAL_ERROR)
        )
    return SimpleNamespace(**functions)


def array(context, address, dtype, shape, strides=None, alignment=None):
    """Device memory as an array, with strides in elements."""
    dtype = np.dtype(dtype)
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    memory = view(context, address, span * dtype.itemsize, alignment or dtype.itemsize)
    return np.ndarray(shape, dtype, memory, 0, [stride * dtype.itemsize for stride in strides])


def scribble(context, workspace, nbytes=_WORKSPACE):
    view(context, workspace, nbytes, 256).fill(0xFF)


def _create(kind):
    return lambda result: store(result, new(kind, SimpleNamespace(context=current(), stream=None, mode=0)))


def _handle(kind, handle):
    assert get(kind, handle).context is current(), "the handle belongs to another GPU"
    return get(kind, handle)


def _set_stream(kind):
    return lambda handle, stream: setattr(_handle(kind, handle), "stream", stream)


# cuBLASLt

Lt = cublas.C
_ATTRIBUTE_TYPES = {
    "product": {Lt.CUBLASLT_MATMUL_DESC_TRANSA: c_int32, Lt.CUBLASLT_MATMUL_DESC_TRANSB: c_int32},
    "layout": {Lt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: c_int32, Lt.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int64},
    "preference": {Lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: c_uint64} | dict.fromkeys((3, 5, 6, 7, 8), c_uint32),
}
# The manual's table: the sums, the scale, the operands and the result.
_PRODUCTS = {
    (Lt.CUBLAS_COMPUTE_32I, "int32", "int8", "int32"),
    (Lt.CUBLAS_COMPUTE_64F, "float64", "float64", "float64"),
}
_PRODUCTS |= {(Lt.CUBLAS_COMPUTE_32F_FAST_TF32, "float32", "float32", "float32")}
_PRODUCTS |= {
    (Lt.CUBLAS_COMPUTE_32F, "float32", x, out) for x in ("float16", "bfloat16", "float32") for out in (x, "float32")
}


def _set_attribute(kind, handle, attribute, value, nbytes):
    wanted = _ATTRIBUTE_TYPES[kind][attribute]
    assert nbytes == ctypes.sizeof(wanted)
    get(kind, handle).attributes[attribute] = wanted.from_address(value).value


cublasLtCreate = _create("cublasLt")
cublasLtMatmulDescSetAttribute = functools.partial(_set_attribute, "product")
cublasLtMatrixLayoutSetAttribute = functools.partial(_set_attribute, "layout")
cublasLtMatmulPreferenceSetAttribute = functools.partial(_set_attribute, "preference")
cublasLtMatmulDescDestroy = functools.partial(destroy, "product")
cublasLtMatrixLayoutDestroy = functools.partial(destroy, "layout")
cublasLtMatmulPreferenceDestroy = functools.partial(destroy, "preference")


def cublasLtMatmulDescCreate(result, compute, scale):
    store(result, new("product", SimpleNamespace(compute=compute, scale=_DTYPES[scale], attributes={})))


def cublasLtMatrixLayoutCreate(result, kind, rows, columns, leading):
    assert leading >= rows > 0 and columns > 0
    layout = SimpleNamespace(dtype=_DTYPES[kind], rows=rows, columns=columns, leading=leading, attributes={})
    store(result, new("layout", layout))


def cublasLtMatmulPreferenceCreate(result):
    store(result, new("preference", SimpleNamespace(attributes={})))


def _transposes(product):
    return [product.attributes.get(x, 0) for x in (Lt.CUBLASLT_MATMUL_DESC_TRANSA, Lt.CUBLASLT_MATMUL_DESC_TRANSB)]


def cublasLtMatmulAlgoGetHeuristic(handle, product, *args):
    *layouts, preference, wanted, result, count = args
    _handle("cublasLt", handle)
    problem, (a, b, c, d) = get("product", product), (get("layout", x) for x in layouts)
    preferred = get("preference", preference).attributes
    alignments = [preferred.get(Lt[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{x}_BYTES"], 256) for x in "ABCD"]
    assert (problem.compute, problem.scale, a.dtype, c.dtype) in _PRODUCTS and (a.dtype, c.dtype) == (b.dtype, d.dtype)
    assert a.attributes.get(Lt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1) < 1 << 16
    if a.dtype == "int8":
        assert _transposes(problem) == [Lt.CUBLAS_OP_T, Lt.CUBLAS_OP_N]
        assert not any(x % 4 for x in (a.leading, b.leading, a.rows, a.columns, *alignments))
    assert preferred[Lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] >= _WORKSPACE and wanted == 1
    choice = cublas.Choice.from_address(result)
    choice.algo[0], choice.workspaceSize = new("algorithm", (product, layouts, alignments)), _WORKSPACE
    store(count, 1, c_int)


def _tf32(x):
    return ((x.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def cublasLtMatmul(handle, product, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
    algorithm, workspace, nbytes, stream = rest
    context, problem = _handle("cublasLt", handle).context, get("product", product)
    *chosen_for, alignments = get("algorithm", c_uint64.from_address(algorithm).value)
    assert chosen_for == [product, [a_layout, b_layout, c_layout, d_layout]] and nbytes >= _WORKSPACE
    alpha, beta = (
        np.frombuffer(ctypes.string_at(x, np.dtype(problem.scale).itemsize), problem.scale)[0] for x in (alpha, beta)
    )
    layouts = [get("layout", x) for x in chosen_for[1]]
    driver.machine.calls[Lt(problem.compute).name] += 1

    def matrices(address, x, alignment):
        batches = x.attributes.get(Lt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1)
        step = x.attributes.get(Lt.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 0)
        return array(context, address, x.dtype, (batches, x.rows, x.columns), (step, 1, x.leading), alignment)

    def run():
        *operands, added, out = map(matrices, (a, b, c, d), layouts, alignments)
        assert not any(np.shares_memory(x, out) for x in operands) and len({len(x) for x in (*operands, out)}) == 1
        scribble(context, workspace)
        if problem.compute == Lt.CUBLAS_COMPUTE_32F_FAST_TF32:
            operands = map(_tf32, operands)
        left, right = ((x.mT if flip else x).astype(problem.scale) for x, flip in zip(operands, _transposes(problem)))
        with np.errstate(all="ignore"):
            result = alpha * (left @ right)
            assert result.shape == out.shape
            out[...] = result + beta * added.astype(problem.scale) if beta else result

    stream_of(stream).add("matmul", run)


# cuFFT

_FFT_TYPES = {"R": "float32", "C": "complex64", "D": "float64", "Z": "complex128"}
cufftDestroy = functools.partial(destroy, "fft")
cufftSetStream = _set_stream("fft")


def cufftCreate(result):
    store(result, new("fft", SimpleNamespace(context=current(), allocates=True)), c_int)


def cufftSetAutoAllocation(plan, allocates):
    get("fft", plan).allocates = allocates


def cufftMakePlanMany64(handle, rank, sizes, inembed, istride, idist, onembed, ostride, odist, kind, batch, workspace):
    plan = _handle("fft", handle)
    assert 1 <= rank <= 3 and inembed is None and onembed is None and batch > 0 and not plan.allocates
    plan.sizes, plan.batch = tuple((c_int64 * rank).from_address(sizes)), batch
    plan.dtypes = [np.dtype(_FFT_TYPES[letter]) for letter in cufft.C(kind).name[-3::2]]
    store(workspace, _WORKSPACE, c_size_t)


def cufftSetWorkArea(plan, workspace):
    get("fft", plan).workspace = workspace


def cufftXtExec(handle, source, target, direction):
    plan = _handle("fft", handle)
    whole = (plan.batch, *plan.sizes)
    half, axes, workspace = (*whole[:-1], whole[-1] // 2 + 1), range(1, len(whole)), plan.workspace
    kinds = "".join(dtype.kind for dtype in plan.dtypes)
    alignment = max(dtype.itemsize for dtype in plan.dtypes)

    def run():
        shapes = {"cc": (whole, whole), "fc": (whole, half), "cf": (half, whole)}[kinds]
        x, out = (array(plan.context, *each, None, alignment) for each in zip((source, target), plan.dtypes, shapes))
        scribble(plan.context, workspace)
        if kinds == "cf":
            edges = x[..., [0, -1] if whole[-1] % 2 == 0 else [0]]
            assert len(axes) == 1 and not edges.imag.any(), "the spectrum of a real signal is Hermitian"
            out[...] = np.fft.irfftn(x, plan.sizes, axes, "forward")
            x[...] = np.nan
        elif direction == cufft.C.CUFFT_INVERSE:
            out[...] = np.fft.ifftn(x, None, axes, "forward")
        else:
            out[...] = (np.fft.fftn if kinds == "cc" else np.fft.rfftn)(x, None, axes)

    stream_of(plan.stream).add("fft", run)


# cuSOLVER, cuBLAS and cuSPARSE. Each routine's parameters after the handle are named as in its manual, with the shape
# of each array as (leading dimension, columns). The arithmetic is LAPACK's.

cusolverDnCreate, cusolverDnSetStream = _create("cusolver"), _set_stream("cusolver")
cublasCreate_v2, cublasSetStream_v2 = _create("cublas"), _set_stream("cublas")
cusparseCreate, cusparseSetStream = _create("cusparse"), _set_stream("cusparse")
cusolverDnCreateParams = _create("params")
_PARAMETERS = {
    "potrf": "uplo n A[lda,n] lda work lwork info",
    "getrf": "m n A[lda,n] lda work ipiv[min(m,n)] info",
    "geqrf": "m n A[lda,n] lda tau[min(m,n)] work lwork info",
    "orgqr": "m n k A[lda,n] lda tau[k] work lwork info",
    "ormqr": "side trans m n k A[lda,k] lda tau[k] C[ldc,n] ldc work lwork info",
    "syevd": "jobz uplo n A[lda,n] lda W[n] work lwork info",
    "sytrd": "uplo n A[lda,n] lda D[n] E[n-1] tau[n-1] work lwork info",
    "gesvd": "jobu jobvt m n A[lda,n] lda S[n] U[ldu,{65:m,83:n,78:0}[jobu]] ldu VT[ldvt,n*(jobvt!=78)] ldvt "
    "work lwork rwork[n-1] info",
    "trsm": "side uplo trans diag m n alpha[1] A[lda,(m,n)[side]] lda B[ldb,n] ldb",
    "trsv": "uplo trans diag n A[lda,n] lda x[n] incx",
}
_LETTERS = {"uplo": "LU", "side": "LR", "trans": "NTC", "diag": "NU", "jobz": "NV"}
_REAL_NAMES = {"ungqr": "orgqr", "unmqr": "ormqr", "heevd": "syevd", "hetrd": "sytrd"}
_LENGTH = 256  # elements of workspace


def cublasSetPointerMode_v2(handle, mode):
    get("cublas", handle).mode = mode


def cublasGemmEx(handle, flip_a, flip_b, m, n, k, alpha, a, kind, lda, b, b_kind, ldb, beta, c, c_kind, ldc, *modes):
    """The plain product that the benchmark compares with."""
    handle = _handle("cublas", handle)
    assert not (flip_a or flip_b) and kind == b_kind == c_kind

    def run():
        shapes = (a, (m, k), lda), (b, (k, n), ldb), (c, (m, n), ldc)
        left, right, out = (array(handle.context, at, _DTYPES[kind], shape, (1, step)) for at, shape, step in shapes)
        out[...] = left @ right

    stream_of(handle.stream).add("gemm", run)


def _typed(function):
    library, letter, routine, suffix = re.fullmatch(
        "(cusolver|cublas|cusparse)(?:Dn)?([SDCZ])([a-z2]+)(.*)", function
    ).groups()
    dtype = np.dtype({"S": "f4", "D": "f8", "C": "c8", "Z": "c16"}[letter])
    if suffix.startswith("_bufferSize"):
        return lambda *args: store(args[-1], *((_WORKSPACE, c_size_t) if library == "cusparse" else (_LENGTH, c_int)))
    return (
        functools.partial(_gtsv2, dtype)
        if routine == "gtsv2"
        else functools.partial(_lapack, library, dtype, letter + routine)
    )


def _lapack(library, dtype, name, handle, *args):
    handle, routine = _handle(library, handle), _REAL_NAMES.get(name[1:], name[1:])
    parameters = [text.partition("[")[::2] for text in _PARAMETERS[routine].split()]
    given = dict(zip([name for name, _ in parameters], args, strict=True))
    is_complex = dtype.kind == "c"
    assert given.get("lwork", _LENGTH) >= _LENGTH and given["lda"] >= 1
    assert routine != "trsm" or handle.mode == cusolver.C.CUBLAS_POINTER_MODE_DEVICE
    assert routine != "gesvd" or min(given["m"], given["ldu"]) >= given["n"] <= given["ldvt"]

    def scratch():
        return [np.zeros(1 << 16, np.complex128), np.array(1 << 16, np.int32)]

    def as_lapack_takes_it(parameter, shape):
        value = given[parameter]
        if parameter == "work":
            scribble(handle.context, value, _LENGTH * dtype.itemsize)
            return [x for _ in range({"getrf": 0, "syevd": 2 + is_complex}.get(routine, 1)) for x in scratch()]
        if shape or parameter == "info":
            count = int(np.prod(eval(shape[:-1] or "1", dict(given))))
            kind = np.finfo(dtype).dtype if parameter in ("W", "D", "E", "S", "rwork") else dtype
            kind = np.int32 if parameter in ("ipiv", "info") else kind
            found = array(handle.context, value, kind, (count,)) if count else np.zeros(1)
            return scratch()[:is_complex] if parameter == "rwork" else [found]
        if parameter in _LETTERS or parameter.startswith("job"):
            return [np.array(ord(_LETTERS[parameter][value]) if parameter in _LETTERS else value, np.uint8)]
        return [] if parameter == "lwork" else [np.array(value, np.int32)]

    def run():
        values = [x for parameter in parameters for x in as_lapack_takes_it(*parameter)]
        module = "scipy.linalg.cython_" + ("blas" if library == "cublas" else "lapack")
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(values))(Foreign(module, name.lower()).address())
        call(*[x.ctypes.data for x in values])
        assert "info" not in given or values[-1][0] >= 0, f"parameter {-values[-1][0]} is illegal"

    stream_of(handle.stream).add(name, run, capturable=False)


def _gtsv2(dtype, handle, m, n, dl, d, du, b, ldb, workspace):
    handle = _handle("cusparse", handle)
    assert m >= 3 and ldb >= m

    def run():
        below, middle, above = (array(handle.context, x, dtype, (m,)) for x in (dl, d, du))
        assert below[0] == 0 and above[-1] == 0
        scribble(handle.context, workspace)
        sides = array(handle.context, b, dtype, (m, n), (1, ldb))
        sides[...] = np.linalg.solve(np.diag(middle) + np.diag(below[1:], -1) + np.diag(above[:-1], 1), sides)

    stream_of(handle.stream).add("gtsv2", run, capturable=False)


def cusolverDnXgeev_bufferSize(*args):
    store(args[-2], _WORKSPACE)
    store(args[-1], 64)


def cusolverDnXgeev(handle, params, left, right, n, kind, a, lda, w_kind, w, *args):
    _, _, ldvl, v_kind, v, ldvr, compute, workspace, on_device, scratch, on_host, info = args
    handle, dtype = _handle("cusolver", handle), np.dtype(_DTYPES[kind])
    assert get("params", params) and not left and kind == w_kind == v_kind == compute and ldvl >= 1
    assert on_device >= _WORKSPACE and on_host >= 64 and scratch

    def run():
        scribble(handle.context, workspace)
        matrix = array(handle.context, a, dtype, (n, n), (1, lda))
        *values, _, vectors, status = scipy.linalg.get_lapack_funcs("geev", [matrix])(matrix, 0, right)
        array(handle.context, w, dtype, (len(values), n))[...] = values
        array(handle.context, info, np.int32, (1,))[0] = status
        if right:
            array(handle.context, v, dtype, (n, n), (1, ldvr))[...] = vectors

    stream_of(handle.stream).add("geev", run, capturable=False)


# NCCL. Every collective is a message from each rank to each, and then a wait for those of the others.

_group = driver.threading.local()


def ncclCommInitAll(result, count, ordinals):
    ordinals, mail = list((c_int * count).from_address(ordinals)), collections.defaultdict(list)
    assert len(set(ordinals)) == count
    for rank, ordinal in enumerate(ordinals):
        context, taken = driver.machine.contexts[ordinal], collections.Counter()
        assert all(pool.readers >= set(ordinals) for pool in context.pools), "peers use each other's buffers directly"
        member = SimpleNamespace(context=context, rank=rank, size=count, mail=mail, taken=taken)
        store(result + 8 * rank, new("communicator", member))


def _nccl_dtype(number):
    return np.dtype([name for name, x in nccl.C.__members__.items() if x == number][-1].removeprefix("nccl").lower())


def _send(member, stream, peers, label, read):
    stream, message = stream_of(stream), SimpleNamespace(label=label)
    stream.add("send", lambda: setattr(message, "data", read().copy()), capturable=False)
    message.arrive = functools.partial(stream.finish, stream.position)
    for peer in peers:
        member.mail[member.rank, peer].append(message)
    driver.lock.notify_all()


def _receive(member, stream, peers, label, write):
    places = [(member.mail[peer, member.rank], member.taken[peer]) for peer in peers]
    member.taken.update(peers)
    done = []

    def run():
        assert driver.lock.wait_for(lambda: all(len(box) > n for box, n in places), 60), "a rank never came"
        for box, n in places:
            assert box[n].label == label, "the ranks make different calls"
            box[n].arrive()
        if not done:
            done.append(write([box[n].data for box, n in places]))

    stream_of(stream).add("receive", run, capturable=False)


def _collective(name, source, target, count, datatype, *args):
    *operation, communicator, stream = args
    member, dtype, label = _handle("communicator", communicator), _nccl_dtype(datatype), (name, count, datatype)
    assert operation in ([], [nccl.C.ncclSum])
    everyone, one, each = range(member.size), (count,), (member.size, count)

    def write(parts):
        stack = np.stack([x[member.rank] if x.ndim == 2 else x for x in parts])
        result = stack.sum(0, dtype) if operation else stack
        array(member.context, target, dtype, result.shape)[...] = result

    shape = each if name in ("scatter", "all to all") else one
    _send(member, stream, everyone, label, lambda: array(member.context, source, dtype, shape))
    _receive(member, stream, everyone, label, write)


ncclAllReduce, ncclReduceScatter = functools.partial(_collective, "reduce"), functools.partial(_collective, "scatter")
ncclAllGather, ncclAlltoAll = functools.partial(_collective, "gather"), functools.partial(_collective, "all to all")


def ncclGroupStart():
    _group.receives = []


def ncclGroupEnd():
    for receive in vars(_group).pop("receives"):
        receive()


def ncclSend(source, count, datatype, peer, communicator, stream):
    member = _handle("communicator", communicator)
    assert hasattr(_group, "receives"), "outside a group, a send waits for its receive"
    _send(member, stream, [peer], count, lambda: array(member.context, source, _nccl_dtype(datatype), (count,)))


def ncclRecv(target, count, datatype, peer, communicator, stream):
    member = _handle("communicator", communicator)

    def write(parts):
        array(member.context, target, _nccl_dtype(datatype), (count,))[...] = parts[0]

    _group.receives.append(lambda: _receive(member, stream, [peer], count, write))
