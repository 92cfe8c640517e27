#!/usr/bin/env python3
"""Turn the results of `compare.py --json` into a Markdown table and, if a second path is given, a chart."""

import json
import sys
from pathlib import Path


def table(results):
    yield "| program | Cotan ms | JAX ms | run | first call | memory |\n|---|--:|--:|--:|--:|--:|"
    for name, result in results.items():
        rounded = [float(f"{result[side]['run'] * 1e3:.3g}") for side in ("cotan", "jax")]
        times = [f"{ms:g}" for ms in rounded]
        ratios = [f"{result['ratio'][key]:.2f}" if key in result["ratio"] else "" for key in ("run", "first", "memory")]
        yield f"| `{name}` | {' | '.join(times + ratios)} |"


def chart(results, path):
    import matplotlib.pyplot as plt

    rows = sorted((result["ratio"]["run"], name) for name, result in results.items() if "first" in result["ratio"])
    ratios, names = zip(*rows)
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 0.25 * len(rows) + 0.8), layout="constrained")
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.8, 2 * max(ratios)), xlabel="JAX's run time over Cotan's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1]).read_text())["results"]
    print("\n".join(table(measured)))
    if sys.argv[2:]:
        chart(measured, sys.argv[2])
