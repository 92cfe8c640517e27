"""Best polynomial and rational approximations, by Remez's exchange algorithm in high precision."""

from collections.abc import Callable, Sequence
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 60
GRID = 500


def _value(coefficients: Sequence[Any], x: Any) -> Any:
    total = mp.mpf(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _extrema(errors: Sequence[Any], count: int) -> list[int]:
    """The positions of up to `count` large errors of alternating sign."""
    peaks = [0]
    for index, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = index
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


class Problem:
    """Minimise the largest `weight(x) * (P(x) / Q(x) - function(x))` on an interval, with Q(0) = 1.

    Without a weight the error is relative. `pinned` fixes P(0). `warp` above 1 crowds the grid toward `low`.
    """

    def __init__(
        self, function: Callable, low: Any, high: Any, weight: Callable | None = None, pinned: Any = None, warp: int = 1
    ) -> None:
        steps = [((1 - mp.cospi(mp.mpf(2 * k + 1) / (2 * GRID))) / 2) ** warp for k in range(GRID)]
        self.xs = [low + (mp.mpf(high) - low) * step for step in steps]
        self.ys = [function(x) for x in self.xs]
        self.weights = [abs(weight(x) if weight else 1 / y) for x, y in zip(self.xs, self.ys)]
        self.fixed = [] if pinned is None else [mp.mpf(pinned)]

    def errors(self, top: Sequence[Any], bottom: Sequence[Any]) -> list[Any]:
        return [w * (_value(top, x) / _value(bottom, x) - y) for x, y, w in zip(self.xs, self.ys, self.weights)]

    def _level(self, nodes: Sequence[int], m: int, n: int, bottom: list[Any] | None) -> tuple[list[Any], list[Any]]:
        """Make the errors at `nodes` equal and alternating, taking Q from `bottom`; without it, make them zero."""
        rows, targets, first = [], [], len(self.fixed)
        for turn, node in enumerate(nodes):
            x, y = self.xs[node], self.ys[node]
            level = [] if bottom is None else [(-1) ** turn * _value(bottom, x) / self.weights[node]]
            rows.append([x**k for k in range(first, m + 1)] + [-y * x**k for k in range(1, n + 1)] + level)
            targets.append(y - sum(self.fixed))
        found = self.fixed + list(mp.lu_solve(rows, targets))
        return found[: m + 1], [mp.mpf(1), *found[m + 1 : m + 1 + n]]

    def solve(self, m: int, n: int) -> tuple[list[Any], list[Any]]:
        """The coefficients of P and Q, of degrees `m` and `n`, from the constant term up."""
        free = m + n + 1 - len(self.fixed)
        top, bottom = self._level([int((k + 0.55) * GRID / (free + 0.2)) for k in range(free)], m, n, None)
        for _ in range(12):
            errors = self.errors(top, bottom)
            nodes = _extrema(errors, free + 1)
            if len(nodes) <= free or max(map(abs, errors)) < 1.05 * min(abs(errors[node]) for node in nodes):
                break
            for _ in range(3 if n else 1):
                top, bottom = self._level(nodes, m, n, bottom)
        return top, bottom

    def rounded(self, m: int, n: int, dtype: type) -> tuple[list[float], list[float], float]:
        """`solve` in a float type, and the error. The terms yet to be rounded make up for each rounding."""
        top, bottom = self.solve(m, n)
        if n and not self.fixed:
            # Scaling P and Q alike lets their constant terms have almost exactly the right ratio.
            scales = [1 + mp.mpf(k) / 64 for k in range(64)]
            scale = min(scales, key=lambda scale: abs(float(dtype(float(scale * top[0]))) - scale * top[0]))
            top, bottom = [scale * c for c in top], [scale * c for c in bottom]
        terms = [(top, k) for k in range(len(self.fixed), m + 1)] + [(bottom, k) for k in range(1, n + 1)]
        terms.sort(key=lambda term: term[1])
        xs, ys, weights = (np.array(column, float) for column in (self.xs, self.ys, self.weights))
        weights /= np.array([_value(bottom, x) for x in self.xs], float)
        effects = np.stack([weights * xs**k * (1 if side is top else -ys) for side, k in terms], axis=1)
        sizes = np.abs(effects).max(axis=0)
        for index, (side, k) in enumerate(terms):
            exact, side[k] = side[k], mp.mpf(float(dtype(float(side[k]))))
            rest = slice(index + 1, None)
            harm = effects[:, index] * float(side[k] - exact)
            changes = np.linalg.lstsq(effects[:, rest] / sizes[rest], -harm, rcond=1e-9)[0] / sizes[rest]
            for (other, power), change in zip(terms[rest], changes):
                other[power] += change
        worst = float(max(map(abs, self.errors(top, bottom))))
        return [float(str(dtype(float(c)))) for c in top], [float(str(dtype(float(c)))) for c in bottom], worst
