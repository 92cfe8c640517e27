"""How the harder primitives are computed from simpler ones: elementary and special functions, the FFT, sorting."""
