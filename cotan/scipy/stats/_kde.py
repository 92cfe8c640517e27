"""Kernel density estimates."""

from typing import Any

from cotan import lax, random
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape
from cotan.numpy._promotion import as_array, promote_dtypes_inexact, to_inexact_array
from cotan.scipy import special
from cotan.scipy.stats._common import LOG_2PI
from cotan.tree_util import register_pytree_node_class

_FIELDS = ("neff", "dataset", "weights", "covariance", "inv_cov")


def _real_points(points: ArrayLike) -> Array:
    points = jnp.atleast_2d(to_inexact_array("gaussian_kde", points))
    if points.aval.kind == "c":
        raise NotImplementedError(with_user_line("gaussian_kde does not support complex data."))
    return points


def _log_kernels(centers: Array, points: Array, covariance: Array) -> Array:
    """The log density of a normal distribution at each center (a row) for each point (a column)."""
    centers, points, covariance = promote_dtypes_inexact(centers, points, covariance)
    root = lax.linalg.cholesky(covariance)
    centers, points = (lax.linalg.triangular_solve(root, x, left_side=True, lower=True) for x in (centers, points))
    squares = jnp.sum(jnp.square(centers[:, :, None] - points[:, None, :]), 0)
    return -(squares + len(root) * LOG_2PI) / 2 - jnp.sum(jnp.log(jnp.diagonal(root)))


@register_pytree_node_class
class gaussian_kde:
    """A density made of one normal distribution for each column of `dataset`. It is a pytree.

    The kernels' covariance is the data's, times the square of a factor. `bw_method` is "scott", "silverman", that
    factor, or a function that computes it from this object.
    """

    __module__ = "cotan.scipy.stats"

    def __init__(self, dataset: ArrayLike, bw_method: Any = None, weights: ArrayLike = None) -> None:
        self.dataset = _real_points(dataset)
        if self.dataset.size < 2:
            raise ValueError(with_user_line("`dataset` input should have multiple elements."))
        if weights is None:
            self.weights = jnp.full(self.n, 1 / self.n, self.dataset.dtype)
        else:
            self.dataset, weights = promote_dtypes_inexact(self.dataset, weights, name="gaussian_kde")
            if weights.shape != (self.n,):
                raise ValueError(with_user_line(f"`weights` should have shape ({self.n},), got {weights.shape}."))
            self.weights = weights / jnp.sum(weights)
        self.neff = 1 / jnp.sum(jnp.square(self.weights))
        spread = jnp.atleast_2d(jnp.cov(self.dataset, aweights=self.weights))
        self.covariance = spread * self._factor(bw_method) ** 2
        self.inv_cov = jnp.linalg.inv(self.covariance)

    def _factor(self, method: Any) -> ArrayLike:
        if callable(method):
            return method(self)
        if method is None or (isinstance(method, str) and method in ("scott", "silverman")):
            return (self.neff * ((self.d + 2) / 4 if method == "silverman" else 1)) ** (-1 / (self.d + 4))
        if isinstance(method, str) or not jnp.isscalar(method):
            raise ValueError(with_user_line("`bw_method` should be 'scott', 'silverman', a scalar, or a callable."))
        return method

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """The estimate's arrays, as pytree leaves."""
        return tuple(getattr(self, name) for name in _FIELDS), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: Any) -> "gaussian_kde":
        """The estimate that has these leaves."""
        estimate = object.__new__(cls)
        vars(estimate).update(zip(_FIELDS, children))
        return estimate

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of data points."""
        return self.dataset.shape[1]

    def _kernels_at(self, points: ArrayLike) -> Array:
        points = _real_points(points)
        if points.shape == (1, self.d):
            points = points.T
        if len(points) != self.d:
            raise ValueError(with_user_line(f"points have dimension {len(points)}, dataset has dimension {self.d}"))
        return _log_kernels(self.dataset, points, self.covariance)

    def evaluate(self, points: ArrayLike) -> Array:
        """The density at each column of `points`."""
        return self.weights @ jnp.exp(self._kernels_at(points))

    __call__ = evaluate

    def pdf(self, x: ArrayLike) -> Array:
        """The density at each column of `x`."""
        return self.evaluate(x)

    def logpdf(self, x: ArrayLike) -> Array:
        """The logarithm of the density, which does not underflow far from the data."""
        return special.logsumexp(self._kernels_at(x), axis=0, b=self.weights[:, None])

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Array:
        """The integral of the density times a normal density."""
        mean, cov = jnp.atleast_1d(jnp.squeeze(as_array("integrate_gaussian", mean))), jnp.atleast_2d(cov)
        if mean.shape != (self.d,) or cov.shape != (self.d, self.d):
            raise ValueError(with_user_line(f"Shapes {mean.shape} and {cov.shape} do not have dimension {self.d}."))
        return self.weights @ jnp.exp(_log_kernels(self.dataset, mean[:, None], self.covariance + cov)[:, 0])

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Array:
        """The integral of a one-dimensional density between two scalars."""
        if self.d != 1 or jnp.ndim(low) or jnp.ndim(high):
            raise ValueError(with_user_line("integrate_box_1d needs one-dimensional data and scalar limits."))
        above, below = (special.ndtr((x - self.dataset[0]) / jnp.sqrt(self.covariance[0, 0])) for x in (high, low))
        return self.weights @ (above - below)

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """The integral of the product of two estimates."""
        if other.d != self.d:
            raise ValueError(with_user_line(f"The estimates have different dimensions, {self.d} and {other.d}."))
        overlaps = jnp.exp(_log_kernels(self.dataset, other.dataset, self.covariance + other.covariance))
        return self.weights @ overlaps @ other.weights

    def resample(self, key: Array, shape: Shape = ()) -> Array:
        """Random draws from the density, of shape `(d, *shape)`."""
        choice_key, noise_key = random.split(key)
        chosen = random.choice(choice_key, self.n, shape, p=self.weights)
        dtype = self.dataset.dtype
        noise = random.multivariate_normal(noise_key, jnp.zeros(self.d, dtype), self.covariance, shape, dtype)
        return self.dataset[:, chosen] + jnp.moveaxis(noise, -1, 0)

    def integrate_box(self, low_bounds: ArrayLike, high_bounds: ArrayLike, maxpts: int | None = None) -> Array:
        """Not supported, as in JAX."""
        raise NotImplementedError(with_user_line("Only 1D box integrations are supported; use `integrate_box_1d`."))

    def set_bandwidth(self, bw_method: Any = None) -> None:
        """Not supported, as in JAX."""
        raise NotImplementedError(with_user_line("The bandwidth is fixed; make a new estimate with `bw_method`."))
