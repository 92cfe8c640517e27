"""The expressions that probes evaluate.

- x, y and z are between -3 and 3, or are special values; i has wild indices.
- u, v and w are positive, t is between 0 and 1, and n is a small whole number.
- The matrix a is well conditioned, s is also positive definite, b is a right-hand side, and m is mostly zeros.
- q is a sequence that is long enough for attention to work in tiles.
- `axis` is one of x's, `other` is any dtype, and `flag` is true or false.
"""

import re
from typing import NamedTuple


class Group(NamedTuple):
    dtypes: str  # names, or the letters of kinds
    comparison: str  # see `checking.compare`
    text: str
    special: bool = False
    smooth: bool = False  # whether to take derivatives
    portable: bool = True  # whether JAX has these, and is right about them
    transforms: bool = True
    most: int = 20_000  # elements
    weight: float = 1  # how often each is drawn; less for those that are slow to compile

    @property
    def expressions(self):
        return re.split(r"\s*[;\n]\s*", self.text.strip())


def _calls(form, names):
    """For example "lax.{}({})" and "exp:x pow:uy"."""
    return ";".join(form.format(name, ", ".join(args)) for name, args in (x.split(":") for x in names.split()))


def _exact(kinds, text, **options):
    return Group(kinds, "bits", text, special=True, **options)


_LAX, _PRIVATE = "lax.{}({})", 'PRIMITIVES["{}"].bind({})'
_REAL, _COMPLEX = "float32 float32 float64", "complex64 complex128"
_FLOAT, _INEXACT = f"{_REAL} float16 bfloat16", f"{_REAL} {_COMPLEX}"
_ELEMENTARY = (
    "exp:x exp2:x expm1:x log:u log1p:u logistic:x rsqrt:u sqrt:u sin:x cos:x tan:x asin:t acos:t atan:x sinh:x cosh:x "
    "tanh:x asinh:x atanh:t pow:uy"
)

GROUPS = {
    "any": _exact("biufc", """
        lax.select(lax.eq(x, y), x, z); lax.ne(x, y); lax.stop_gradient(lax.copy_p.bind(x))
        jnp.concatenate([x, y], axis).T
        lax.pad(x, y.ravel()[0], [(1, 1, flag)] * x.ndim); x.at[i].get(mode="clip"); x.at[i].set(y[0], mode="drop")
        lax.dynamic_slice_in_dim(x, i[0], 1, axis); lax.dynamic_update_slice_in_dim(x, y[:1], i[0], 0)
        """),
    "ordered": _exact("biuf", _calls(_LAX, "max:xy min:xy lt:xy le:xy gt:xy ge:xy clamp:xyz") + """
        lax.convert_element_type(x, other); lax.sort((x, y), axis, True, 1 + flag); lax.argmax(x, axis, "int32")
        lax.argmin(x, axis, "int32")
        """),
    "extremes": Group("iuf", "equal", """
        lax.cummax(x, axis, flag); lax.cummin(x, axis, flag)
        x.at[i].max(y[0]); x.at[i].min(y[0]); jnp.searchsorted(jnp.sort(x.ravel()), y)
        """, special=True),
    "largest": Group("iuf", "equal", "lax.reduce_max(x, (axis,)); lax.reduce_min(x, (axis,))", special=True,
        portable=False),  # JAX loses a NaN in a large array
    "total order": _exact("iuf", _calls(_PRIVATE, "eq_to:xy le_to:xy lt_to:xy") + """
        lax.top_k(x, x.shape[-1] // 2 + 1); lax.approx_max_k(x.astype("float32"), 1)
        """, portable=False),
    "arithmetic": _exact("iuf", _calls(_LAX, "add:xy sub:xy mul:xy div:xy rem:xy neg:x sign:x square:x")),
    "signed": _exact("if", "lax.abs(x)"),
    "floats": _exact("f", _calls(_LAX, "floor:x ceil:x round:x is_finite:x sqrt:x nextafter:xy") + "; jnp.round(x)"),
    "wide floats": _exact(_FLOAT, """
        lax.reduce_precision(x, 5 if flag else 8, 3); lax.bitcast_convert_type(x, "uint8"); jnp.frexp(x)
        """),
    "bits": _exact("biu", _calls(_LAX, "bitwise_and:xy bitwise_or:xy bitwise_xor:xy bitwise_not:x")),
    "integers": _exact("iu", _calls(_LAX, "shift_left:xy shift_right_logical:xy shift_right_arithmetic:xy clz:x") + """
        lax.population_count(x); lax.integer_pow(x, 5); lax.reduce_sum(x, (axis,)); lax.reduce_prod(x | 1, (axis,))
        lax.cumsum(x, axis, flag); x // y; x % y; x.at[i].add(y[0]); x.at[i].multiply(y[0]); (x + y > z) & (x * y < z)
        """),
    "wide integers": _exact("int8 uint8 int16 uint16 int32 uint32 int64 uint64", """
        lax.mulhi(x, y); jnp.tensordot(x.reshape(-1, x.shape[-1])[:40], y.reshape(-1, x.shape[-1])[:40], (1, 1))
        lax.bitcast_convert_type(x, "int8"); x // 7 + y % 10; jnp.clip(x, 1, 100) + y
        """),
    "parts": _exact("c", _calls(_LAX, "real:x imag:x conj:x neg:x add:xy sub:xy")),
    "limits": Group(_FLOAT, "close", _calls(_LAX, re.sub(":[ut]", ":x", _ELEMENTARY)) + ";"
        + _calls(_LAX, "cbrt:x acosh:x atan2:xy erf:x erfc:x erf_inv:x"), special=True, portable=False),
    "elementary": Group(_FLOAT, "close", _calls(_LAX, f"{_ELEMENTARY} cbrt:x atan2:xy erf:x erfc:x erf_inv:t")
        + "; lax.acosh(u + 1)", smooth=True),
    "complex": Group(_COMPLEX, "close", _calls(_LAX, f"{_ELEMENTARY} acosh:u abs:x div:xy mul:xy"), smooth=True,
        most=2000),
    "complex slopes": Group(_COMPLEX, "close", "lax.sign(x); lax.acosh(x)", smooth=True, most=2000,
        portable=False),  # JAX's derivatives are wrong
    "special": Group(_REAL, "close", _calls(_LAX, "lgamma:u digamma:u bessel_i0e:x bessel_i1e:x igamma:uv igammac:uv"),
        smooth=True, most=300, weight=0.4),
    "rare special": Group(_REAL, "close", _calls(_PRIVATE,
        "fma:xyz scale:xn trigamma:u bessel_i0:x bessel_i1:x logit:t xlogy:xu xlog1py:xu gammasgn:x ndtr:x ndtri:t "
        "erfcx:x log_ndtr:x log_ndtr_slope:x polygamma:nu zeta:uv gamma_density:uv beta_density:uvt igamma_grad_a:uv "
        "random_gamma_grad:uv regularized_incomplete_beta:uvt gamma:x betaln:uv beta:uv poch:uv riemann_zeta:x "
        "hyp1f1:uvx hyp2f1:uvwt expn:nu expi:x spence:u sine_integral:x cosine_integral:u dawsn:x fresnel_sine:x "
        "fresnel_cosine:x owens_t:xy log_gammainc:uv log_gammaincc:uv log_betainc:uvt log_betaincc:uvt betaincc:uvt"),
        portable=False, most=100, weight=0.15),
    "complex special": Group(_COMPLEX, "close", _calls(_PRIVATE, "complex_digamma:u loggamma:u wofz:u"), portable=False,
        most=100, weight=0.3),
    "layers": Group(_REAL, "norm", """
        cotan.nn.softmax(x, axis); cotan.nn.log_softmax(x * y, axis); cotan.nn.standardize(x, axis, epsilon=1.0)
        cotan.nn.gelu(x, flag) * cotan.nn.relu(y); jnp.var(u, axis); lax.cumlogsumexp(x, axis, flag)
        lax.cumprod(t, axis, flag); jnp.prod(1 + x / x.size, axis); x.max(axis) * u.max(axis)
        jnp.sort(x, axis) * y; jnp.sum(jnp.exp(x) * u, axis); cotan.nn.logsumexp(x, axis); jnp.tanh(a / 64) @ b
        lax.reduce_window(x, -np.inf, lax.max, (2,) * x.ndim, (1 + flag,) * x.ndim, "SAME")
        lax.reduce_window(t, np.ones((), t.dtype), lax.mul, (2,) + (1,) * (t.ndim - 1), (1,) * t.ndim, "SAME")
        """, smooth=True),
    "fft": Group(_REAL, "norm", """
        jnp.fft.rfft(x, axis=axis); jnp.fft.fft(lax.complex(x, y), axis=axis); jnp.fft.ifft2(lax.complex(b, b * b))
        jnp.fft.irfft(jnp.fft.rfft(x) * 2, x.shape[-1])
        """, smooth=True, most=2000),
    "linear algebra": Group(_INEXACT, "norm", """
        jnp.linalg.cholesky(s); jnp.linalg.solve(a, b); jnp.linalg.inv(a); jnp.linalg.slogdet(a); lax.linalg.lu(a)
        jnp.linalg.det(a / (4 * a.shape[-1])); jnp.linalg.eigvalsh(s); jnp.linalg.svd(a, compute_uv=False)
        lax.linalg.triangular_solve(a, b, left_side=True, lower=flag, transpose_a=axis == 0); jnp.linalg.qr(a)
        """, smooth=True),
    "factorisations": Group(_REAL, "norm", """
        abs(jnp.linalg.eigh(s)[1]); abs(jnp.linalg.svd(a)[0]); jnp.sort(jnp.linalg.eigvals(s).real)
        lax.linalg.qr(a, pivoting=True)[1].max(); lax.linalg.householder_product(a / 256, b[..., 0] / 4)
        lax.linalg.ormqr(a / 256, b[..., 0] / 4, b); jnp.trace(lax.linalg.schur(a)[0], axis1=-2, axis2=-1)
        jnp.trace(lax.linalg.hessenberg(a)[0], axis1=-2, axis2=-1); lax.linalg.tridiagonal(s)[1].sum(-1)
        lax.linalg.symmetric_product(b, s, symmetrize_output=True); lax.linalg.cholesky_update(jnp.triu(s), b[..., 0])
        lax.linalg.tridiagonal_solve(b[..., 0] / 4, b[..., -1] + 6, b[..., -1] / 4, b)
        cotan.scipy.linalg.eigh_tridiagonal(x.ravel(), y.ravel()[1:], eigvals_only=True)
        """, portable=False, most=30),
    "rare layers": Group(_REAL, "norm", """
        cotan.nn.dot_product_attention(q, q[:, ::-1], q * q, is_causal=flag); rarities.through_ref(x, y)
        rarities.cross_entropy(b); rarities.marked_calls(x)
        """, smooth=True, portable=False),
    "rare calls": Group(_REAL, "norm", """
        rarities.in_blocks(x, y); rarities.with_effects(x); rarities.with_lean_forward_rule(x)
        rarities.attention_gradients(q, flag); rarities.ragged_exchange(x); rarities.onto_winners(x, y)
        """, portable=False, transforms=False),
    "sparse": Group(_REAL, "norm", """
        sparse.BCOO.fromdense(m, nse=m.size).T.sort_indices().sum_duplicates(nse=m.size).todense()
        sparse.BCOO.fromdense(m, nse=m.size) @ m.T; sparse.todense(sparse.BCSR.fromdense(m, nse=m.size))
        (sparse.BCOO.fromdense(m[:4], nse=9) @ sparse.BCOO.fromdense(m.T, nse=9)).todense()
        sparse.bcoo_dot_general_sampled(m, m, np.int32([[0, 0]]), dimension_numbers=(((1,), (1,)), ((), ())))
        sparse.BCSR.fromdense(m, nse=m.size) @ m.T; sparse.BCSR.fromdense(m, nse=m.size).todense()
        (lambda matrix: (matrix.todense(), matrix @ m[0], matrix @ m.T))(sparse.coo_fromdense(m, nse=m.size))
        (lambda matrix: (matrix.todense(), matrix @ m[0], matrix @ m.T))(sparse.csr_fromdense(m, nse=m.size))
        sparse.bcsr_extract(np.int32([0]), np.int32([0] + [1] * m.shape[0]), m)
        sparse.bcoo_extract(sparse.BCOO.fromdense(m, nse=3), m * m).data
        sparse.linalg.spsolve(jnp.resize(u, 3), np.int32([0, 0, 1]), np.int32([0, 1, 3]), jnp.resize(x, 2))
        """, portable=False, transforms=False, most=30, weight=0.4),
    "calls": Group(_REAL, "close", """
        cotan.pure_callback(np.negative, x, x, vmap_method="sequential") * y
        cotan.experimental.checkify.checkify(lambda x: 1 / x, cotan.experimental.checkify.float_checks)(x)[1]
        cotan.vmap(lambda x: lax.while_loop(lambda y: y < 3, lambda y: y * 2, x))(u.ravel())
        cotan.ad_checkpoint.checkpoint_name(x, "x") * y
        lax.optimization_barrier((x, lax.after_all(lax.create_token())))[0]
        """, most=300),
    "stored": Group("float32", "norm", ";".join(
        f'rarities.stored("{name}")' for name in
        "pooling_derivatives scatter_apply algorithm while_derivative remat barriers custom root linear_solve random "
        "generators pivots pivoted counters ref wrappers tokens".split()), portable=False, transforms=False),
}  # fmt: skip
