"""Where the lower layers report to the profiler. While it is off, `recorder` is None and nothing else here runs."""

from typing import Any

recorder: Any = None  # see `cotan/profiler/_recorder.py`
