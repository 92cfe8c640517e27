"""Probability distributions, a module for each, and statistics of samples."""

from cotan._core.lazy import lazy_attributes

_DISTRIBUTIONS = (
    "bernoulli",
    "beta",
    "betabinom",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "gennorm",
    "geom",
    "gumbel_l",
    "gumbel_r",
    "laplace",
    "logistic",
    "multinomial",
    "multivariate_normal",
    "nbinom",
    "norm",
    "pareto",
    "poisson",
    "t",
    "truncnorm",
    "uniform",
    "vonmises",
    "wrapcauchy",
)
_NAMES = {"gaussian_kde": f"{__name__}._kde", **dict.fromkeys(("mode", "rankdata", "sem"), f"{__name__}._samples")}

__all__ = [*_DISTRIBUTIONS, *_NAMES]
__getattr__ = lazy_attributes(__name__, _DISTRIBUTIONS, _NAMES)
