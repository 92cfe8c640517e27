"""Estimate the effect of coaching in eight schools with NumPyro's No-U-Turn sampler. The data is from Rubin (1981).

This is plain JAX code. To run it on Cotan: python -m cotan.compat examples/numpyro_eight_schools.py
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
STANDARD_ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]


def model(errors: jax.Array, effects: jax.Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("school", len(errors)):
        # Sampling standard offsets, and not the effects themselves, avoids the funnel at small tau.
        offset = numpyro.sample("offset", dist.Normal(0.0, 1.0))
        numpyro.sample("observed", dist.Normal(mu + tau * offset, errors), obs=effects)


def main() -> None:
    sampler = MCMC(
        NUTS(model), num_warmup=1000, num_samples=2000, num_chains=4, chain_method="sequential", progress_bar=False
    )
    sampler.run(jax.random.key(0), jnp.array(STANDARD_ERRORS), jnp.array(EFFECTS))
    sampler.print_summary()
    samples = sampler.get_samples()
    print(f"posterior means: mu {samples['mu'].mean():.2f}, tau {samples['tau'].mean():.2f}")


if __name__ == "__main__":
    main()
