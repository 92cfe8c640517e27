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


_AVX2 = "sse4.1 avx avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# LLVM's names, by architecture and by the features that Cotan asks about. LLVM knows the rest of each one's features.
_PROCESSORS = {
    ("x86_64", "sse2"): "x86-64",
    ("x86_64", "sse4.1"): "x86-64-v2 nehalem goldmont tremont",
    ("x86_64", _AVX2): "x86-64-v3 haswell broadwell skylake alderlake raptorlake znver1 znver2 znver3",
    ("x86_64", _AVX512): "x86-64-v4 skylake-avx512",
    ("x86_64", f"{_AVX512} avx512vnni"): "cascadelake icelake-client icelake-server tigerlake",
    ("x86_64", f"{_AVX512} avx512vnni avx512bf16"): "sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ("aarch64", "neon"): "aarch64 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a76 cortex-a78 neoverse-n1 "
    "neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m1 apple-m2 apple-m3",
}
_KINDS = {name: kind for kind, names in _PROCESSORS.items() for name in names.split()}


def named_target(cpu: str) -> Target:
    """This processor if `cpu` is "host", or else one that runs Linux."""
    if cpu == "host":
        return target_for(settings.cotan_cpu_target)
    if cpu not in _KINDS:  # LLVM would end the process
        raise ValueError(f"Unknown CPU {cpu!r}. The known ones are host, {', '.join(_KINDS)}.")
    architecture, features = _KINDS[cpu][0], _KINDS[cpu][1].split()
    vector_bytes = 64 if "avx512f" in features else 32 if "avx2" in features else 16
    registers = 32 if vector_bytes == 64 or architecture == "aarch64" else 16
    name, flags = "generic" if cpu == "aarch64" else cpu, ",".join(f"+{feature}" for feature in features)
    return Target(f"{architecture}-unknown-linux-gnu", name, flags, vector_bytes, registers)


def required_features(target: Target) -> tuple[str, ...]:
    """The instruction sets that matter most among those that a target's code may use."""
    return tuple(filter(target.has, dict.fromkeys(name for _, features in _PROCESSORS for name in features.split())))


def runs_here(target: Target) -> bool:
    host = target_for("host")
    return target.triple[:3] == host.triple[:3] and all(map(host.has, required_features(target)))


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
