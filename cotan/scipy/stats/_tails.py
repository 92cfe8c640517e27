"""Tails of the gamma and beta distributions as primitives, so that a logarithm is finite where the mass underflows."""

import functools

from cotan.lax import _formula as F
from cotan.lax._algorithms.incomplete import log_beta_tail, log_gamma_tail
from cotan.lax._elementwise import from_scipy
from cotan.lax._formula import Term, where
from cotan.lax._wide import Wide


def _log_mass(tail: tuple[Term, Term], upper: bool) -> Term:
    """The logarithm of the mass on one side, given which side is the tail and the logarithm of its mass."""
    is_upper, log_mass = tail
    rest = F.log1p(-F.exp(log_mass))
    return where(is_upper, log_mass, rest) if upper else where(is_upper, rest, log_mass)


def _log_gamma_mass(a: Term, x: Term, *, upper: bool) -> Term:
    return _log_mass(log_gamma_tail(a, x), upper)


def _log_beta_mass(a: Term, b: Term, x: Term, *, upper: bool) -> Term:
    return _log_mass(log_beta_tail(a, b, x), upper)


def _betaincc(a: Term, b: Term, x: Term) -> Term:
    return F.exp(_log_beta_mass(a, b, x, upper=True))


# Each is for a point strictly inside the support.
log_gammainc_p = Wide("log_gammainc", None, functools.partial(_log_gamma_mass, upper=False), None, None)
log_gammaincc_p = Wide("log_gammaincc", None, functools.partial(_log_gamma_mass, upper=True), None, None)
log_betainc_p = Wide("log_betainc", None, functools.partial(_log_beta_mass, upper=False), None, None, None)
log_betaincc_p = Wide("log_betaincc", None, functools.partial(_log_beta_mass, upper=True), None, None, None)
betaincc_p = Wide("betaincc", from_scipy("betaincc"), _betaincc, None, None, None)
