"""Check Cotan's calls of NVIDIA's libraries against the libraries themselves. It needs the `cuda` extra, but no GPU.

- Each prototype, constant and structure is compiled against the headers.
- Each function is looked up in its library.
- cuBLASLt is given the descriptors of real products, and checks their attributes.
- cuDNN is given the graphs of real programs, and must find engines for them on an H100.
"""

import contextlib
import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import nvidia

import cotan as jax
from cotan._backends.cuda import plan
from cotan._backends.cuda.runtime.libraries import binding, cublas, cudnn, cufft, cusolver, nccl
from cotan.lax._attention import fused_attention

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from gpu import GEMM

LIBRARIES = [cublas.library, cufft.library, cusolver.solver, cusolver.blas, cusolver.sparse, nccl.library]
LIBRARIES.append(binding.Library("cublas", GEMM))
HEADERS = "cublasLt.h cublas_v2.h cufftXt.h cusolverDn.h cusparse.h nccl.h".split()
OUT_OF_MEMORY = {"cublasLt": "CUBLAS_STATUS", "cublas": "CUBLAS_STATUS", "cufft": "CUFFT"}
OUT_OF_MEMORY |= {"cusolver": "CUSOLVER_STATUS", "cusparse": "CUSPARSE_STATUS"}
PROLOGUE = """
#include <cstddef>
#include <string_view>
#include <type_traits>
template <class T> constexpr char letter() {
    if (std::is_pointer_v<T>) return 'p';
    if (!std::is_integral_v<T> && !std::is_enum_v<T>) return '?';
    return sizeof(T) == 1 ? 'c' : sizeof(T) == 4 ? 'i' : std::is_signed_v<T> ? 'l' : 'z';
}
template <class R, class... A> constexpr bool takes(R (*)(A...), std::string_view wanted) {
    const char found[] = {letter<A>()..., 0};
    return letter<R>() == 'i' && wanted == found;
}
// This one has an overload for C++.
constexpr cublasStatus_t (*gemm)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *, const void *, cudaDataType, int,
    const void *, cudaDataType, int, const void *, void *, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t
) = cublasGemmEx;
"""
H100 = {
    "deviceName": "NVIDIA H100", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
    "multiProcessorCount": 132, "smCountOrigin": 0, "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448, "oversizedSharedMemoryPerBlock": 0, "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20, "memoryBusWidth": 5120, "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000, "supportCoopLaunch": 1, "isTccDriver": 0,
}  # fmt: skip


def check_headers():
    claims = [
        f'takes({name.replace("cublasGemmEx", "gemm")}, "{letters}")'
        for x in LIBRARIES
        for name, letters in x.prototypes.items()
    ]
    constants = [item for module in (cublas, cufft, cusolver, nccl) for item in module.C.__members__.items()]
    constants += binding.DATA_TYPES.values()
    constants += [(f"{OUT_OF_MEMORY[x.name]}_ALLOC_FAILED", x.out_of_memory) for x in LIBRARIES if x.out_of_memory]
    claims += [f"{name} == {int(value)}" for name, value in constants]
    claims.append(f"sizeof(cublasLtMatmulHeuristicResult_t) == {ctypes.sizeof(cublas.Choice)}")
    for name, _ in cublas.Choice._fields_:
        claims.append(f"offsetof(cublasLtMatmulHeuristicResult_t, {name}) == {getattr(cublas.Choice, name).offset}")
    lines = [*(f"#include <{name}>" for name in HEADERS), PROLOGUE, *(f"static_assert({x});" for x in claims)]
    folders = [
        f"-I{x}" for root in nvidia.__path__ for end in ("include", "include/cccl") for x in Path(root).glob(f"*/{end}")
    ]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", *folders, "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return f"{len(claims)} prototypes, constants and offsets agree with the headers"


def check_symbols():
    return f"{len([getattr(x, name) for x in LIBRARIES for name in x.prototypes])} functions are in their libraries"


class _NoCard(contextlib.nullcontext):
    capability, retired, handles = 90, [], {cublas.library: None, "cudnn": None}

    def remembered(self, key, make):
        return make()


def check_descriptors():
    def any_algorithm(*args):  # only this needs a GPU
        args[-1]._obj.value = 1

    kinds = [("int8", "int32", "int32"), ("float32", "float32", "tf32"), ("float64", "float64", "float64")]
    kinds += [(dtype, dtype, "float32") for dtype in ("float16", "bfloat16", "float32")]
    with mock.patch.object(cublas.library, "cublasLtMatmulAlgoGetHeuristic", any_algorithm):
        for dtype, result, compute in kinds:
            matrices = [plan.Matrices(None, x, 4, 1024, 32, t) for x, t in ((result, 0), (dtype, 0), (dtype, 1))]
            cublas.prepare(_NoCard(), plan.Matmul(*matrices, 3, 8, 16, 32, compute))
    return f"cuBLASLt accepts the descriptors of {len(kinds)} kinds of product"


def _load_stub_driver():
    """cuDNN offers its attention engines only if it can load a driver, although it does not call one to plan."""
    header = next(path for root in nvidia.__path__ for path in Path(root).glob("*/include/cuda.h"))
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", f"{folder}/stub.so"]
        subprocess.run(
            command, input="".join(f"int {name}() {{ return 34; }}" for name in names), text=True, check=True
        )
        ctypes.CDLL(f"{folder}/stub.so")


def check_graphs():
    real, counts = cudnn.frontend(), []
    device = real.create_device_properties(json.dumps(H100))

    class Graph(real.pygraph):
        """It stops short of loading kernels, for which there must be a GPU."""

        def __init__(self, handle, **types):
            super().__init__(**types, device_property=device, sm_version=90)

        def check_support(self):
            counts.append(self.get_execution_plan_count())

        build_plans = get_workspace_size = lambda self: 0

    def convolution(dtype, stride, groups, spatial):
        def run(x, w):
            return jax.lax.conv_general_dilated(x, w, (stride,) * spatial, "SAME", feature_group_count=groups)

        return run, [np.zeros((8, 32, *[12] * spatial), dtype), np.zeros((64, 32 // groups, *[3] * spatial), dtype)]

    def attention(dtype, causal, heads):
        return lambda *args: fused_attention(*args, 0.125, causal), [
            np.zeros((2, 256, n, 64), dtype) for n in (8, heads, heads)
        ]

    half = jax.numpy.bfloat16
    programs = [
        convolution(*x) for x in [("f4", 1, 1, 2), (half, 2, 1, 2), ("f2", 2, 4, 2), ("f8", 2, 1, 1), ("f4", 2, 1, 3)]
    ]
    programs += [attention(half, True, 8), attention("f2", False, 2)]
    with (
        mock.patch.object(cudnn, "frontend", lambda: SimpleNamespace(**vars(real) | {"pygraph": Graph})),
        jax.enable_x64(),
    ):
        from cotan._backends.cuda.lowering import Lowering
        from cotan._backends.cuda.runtime import libraries

        for function, args in programs:
            jaxpr = jax.make_jaxpr(lambda *x, f=function: (out := jax.vjp(f, *x))[1](out[0]))(*args)
            Lowering(jaxpr, (), plan.Gpu(90), libraries.expansions(_NoCard()))
    assert len(counts) == 5 * 3 + 2 * 2 and all(counts), counts
    return f"cuDNN has engines for each of {len(counts)} graphs"


if __name__ == "__main__":
    _load_stub_driver()
    for check in check_headers, check_symbols, check_descriptors, check_graphs:
        print(check(), flush=True)
