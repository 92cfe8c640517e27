"""Where time and memory go: traces for Perfetto, a summary of kernels, and memory profiles for pprof."""

from cotan.profiler._annotations import StepTraceAnnotation, TraceAnnotation, annotate_function
from cotan.profiler._memory import device_memory_profile, save_device_memory_profile
from cotan.profiler._server import start_server, stop_server
from cotan.profiler._tracing import ProfileOptions, start_trace, stop_trace, summary, trace

__all__ = [
    "ProfileOptions",
    "StepTraceAnnotation",
    "TraceAnnotation",
    "annotate_function",
    "device_memory_profile",
    "save_device_memory_profile",
    "start_server",
    "start_trace",
    "stop_server",
    "stop_trace",
    "summary",
    "trace",
]
