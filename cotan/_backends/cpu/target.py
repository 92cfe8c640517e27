"""The processor that code is made for, and how many of its cores this process may use."""

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from cotan._core.config import settings

MAX_THREADS = 1024
_NEEDS_AVX512 = ("avx512", "avx10", "amx", "evex")


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_masks(self) -> bool:
        """Whether an instruction can leave out some lanes at no cost."""
        return self.vector_bytes == 64

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def paired(self) -> tuple[str, ...]:
        """The 16-bit types of which one instruction multiplies and adds two pairs in each lane."""
        if not self.is_x86 or (self.has_masks and not self.has("avx512bw")):
            return ()
        return ("int16", "bfloat16") if self.has_masks and self.has("avx512bf16") else ("int16",)


@functools.cache
def target_for(widest: str) -> Target:
    """This processor, with the vectors that `cotan_cpu_target` asks for. LLVM splits any that are too wide."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if widest not in ("host", "512"):
        features.update({name: False for name in features if name.startswith(_NEEDS_AVX512)})
    wide = widest == "512" or all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl"))
    vector_bytes = 64 if wide else 32 if features.get("avx2") and widest != "128" else 16
    registers = 32 if wide or not triple.startswith("x86") else 16
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def quota_cores(root: Path = Path("/sys/fs/cgroup")) -> float:
    """The container's CPU quota, in cores, under either version of control groups."""
    for names in ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        try:
            quota, period = " ".join((root / name).read_text() for name in names).split()
        except (OSError, ValueError):
            continue
        return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf


@functools.cache
def _available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, quota_cores()))


def thread_count() -> int:
    return max(1, min(settings.cotan_num_threads or _available_cores(), MAX_THREADS))
