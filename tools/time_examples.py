"""Time the examples that use JAX's libraries, from process start to exit, on JAX and on Cotan."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ("flax_digits", "numpyro_eight_schools", "diffrax_neural_ode")
# Each way to run: Python's arguments, and whether compiled code is kept on disk. JAX keeps none by default.
WAYS = {"JAX": ([], "0"), "Cotan": (["-m", "cotan.compat"], "0"), "Cotan, cached": (["-m", "cotan.compat"], "1")}


def seconds(example: str, arguments: list[str], cache: str) -> float:
    command = [sys.executable, *arguments, str(ROOT / "examples" / f"{example}.py")]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": cache}
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="report the median of this many")
    runs = parser.parse_args().runs
    print(f"| example | {' | '.join(WAYS)} |\n|---{'|---' * len(WAYS)}|")
    for example in EXAMPLES:
        seconds(example, *WAYS["Cotan, cached"])  # fills the disk cache, and the system's cache of files
        times = [statistics.median(seconds(example, *way) for _ in range(runs)) for way in WAYS.values()]
        cells = [f"{times[0]:.1f} s", *(f"{ours:.1f} s ({times[0] / ours:.1f}×)" for ours in times[1:])]
        print(f"| `{example}.py` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
