"""Fourier transforms of several kinds and lengths. Run them with `--suite fft_workloads compiled`."""

from library import WORKLOADS, jax, jnp, normal


def add(function, dtype, *shape):
    def build():
        jax.config.update("jax_enable_x64", dtype == "complex128")
        return getattr(jnp.fft, function), (normal(*shape).astype(dtype),)

    WORKLOADS[f"{function}_{dtype}_{'x'.join(map(str, shape))}"] = build


add("fft", "complex64", 1 << 18)
add("fft", "complex64", 256, 1024)
add("fft", "complex64", 64, 1000)
add("fft", "complex64", 64, 1009)
add("fft", "complex128", 256, 1024)
add("rfft", "float32", 256, 2048)
add("fft2", "complex64", 512, 512)
