"""Expressions in `x: f32[b, n]`, `y: f32[b, 4]`, `v: f32[b]`, `i: i32[b]`, `m: f32[b, 3, 3]` and `key`."""

ELEMENTWISE_AND_SIZES = """
x * b + n; x / x.size; b / 2 + x; jnp.tanh(x) ** n; jnp.sqrt(n) * x; x * n ** -0.5; jnp.array(x.shape)
jnp.asarray(b) + i; jnp.array([b, 2.0]); jnp.float32(b) * v; i % b; i < b; i == b; b // (i * i + 1)
jnp.where(v > 0, b, 0); np.float32(2) * b; np.arange(3) * b; jnp.minimum(i, b - 1); jnp.clip(i, 0, b); lax.add(i, b)
lax.convert_element_type(b, 'float32'); jnp.full((b, 2), n); jnp.full_like(x, b); jnp.zeros(b); jnp.ones((2 * b, n + 1))
jnp.zeros_like(x, shape=b); lax.full((b,), b); jnp.zeros(np.prod(x.shape)); jnp.prod(jnp.array(x.shape))
lax.shape_as_value(x.shape); jax.jit(lambda s: s * v)(b); jax.jit(lambda s: jnp.ones(s), static_argnums=0)(b)
jnp.zeros(jax.core.max_dim(b, n)); jnp.zeros(jax.core.min_dim(b, 3)); x + v[:, None]
jnp.exp(x).astype('bfloat16').astype('float32'); jnp.abs(x + 1j); x.view('int32'); x.view('uint8'); jnp.round(x, 1)
jnp.nan_to_num(x); jnp.logaddexp(x, 1.0); jnp.isclose(x, 0.1); jnp.allclose(x, x); jnp.array_equal(x, x)
jnp.select([x > 0, x > -1], [x, -x]); jnp.piecewise(v, [v > 0], [1.0, jnp.sin]); jnp.sinc(x); jnp.i0(x); jnp.gcd(i, 6)
"""

CREATION = """
jnp.arange(b); jnp.arange(1, b); jnp.arange(b, 0, -1); jnp.arange(0, b, 3); jnp.arange(b, b + n)
jnp.arange(0, 2 * b, b); jnp.arange(b, dtype='float32'); jnp.arange(3, b); jnp.eye(b); jnp.eye(b, n, k=1)
jnp.eye(b, k=b - 1); jnp.identity(n); jnp.tri(b, n); jnp.linspace(0, 1, b); jnp.linspace(0, 1, b, endpoint=False)
jnp.linspace(y[0], 2.0, n, retstep=True); jnp.linspace(0, b, 3); jnp.logspace(0, 1, b); jnp.geomspace(1, 9, b)
jnp.meshgrid(v, x[0]); jnp.indices(x.shape); jnp.mgrid[:b, :2]; jnp.r_[v, 0:n]; lax.iota('int32', b)
lax.broadcasted_iota('int32', x.shape, 1); jnp.fromfunction(lambda p, q: p - q, x.shape); jnp.tril(x); jnp.triu(x, 1)
jnp.diag(v); jnp.diag(v, 1); jnp.diag(x); jnp.diagonal(x, 1); jnp.diagonal(m, 0, 1, 2); jnp.diagflat(v); jnp.trace(x)
jnp.trace(m, axis1=1, axis2=2); jnp.diag_indices(b); jnp.vander(v, 3)
jnp.fill_diagonal(jnp.outer(v, v), 0, inplace=False)
"""

SHAPES = """
x.T; x.reshape(-1); x.reshape(n, b); x.reshape(-1, n); y.reshape(2, -1); y.reshape(b, -1, 2); x.ravel('F')
x[1:, 1:].reshape(-1); x[2:, 2:].reshape(-1); x[:3, :3].reshape(-1); x[:, None].squeeze(1); jnp.broadcast_to(v, (n, b))
jnp.broadcast_arrays(x, v[:, None]); jnp.atleast_3d(x); jnp.concatenate([x, y], 1); jnp.concatenate([x, x])
jnp.concatenate(m); jnp.stack([v, v]); jnp.stack(x, 1); jnp.vstack(x); jnp.hstack(x); jnp.column_stack([v, y])
jnp.block([[x, y], [x, y]]); jnp.append(v, 1.0); jnp.split(y, 2, 1); jnp.split(jnp.tile(v, 2), 2); jnp.split(v, [1])
jnp.array_split(v, 3); jnp.split(x, [b // 2]); jnp.unstack(y, axis=1); jnp.tile(x, (2, b)); jnp.repeat(x, 2, 0)
jnp.repeat(v, n); jnp.repeat(v, i % 3, total_repeat_length=2 * b); jnp.flip(x); jnp.rot90(x); jnp.roll(x, 1, 0)
jnp.roll(x, -5); jnp.roll(v, n); jnp.roll(v, i[0]); jnp.pad(x, 1); jnp.pad(x, ((0, n), (b, 0))); jnp.pad(v, (0, -b % 4))
jnp.pad(x, 2, 'edge'); jnp.pad(v, 3, 'wrap'); jnp.pad(v, 3, 'reflect'); jnp.pad(v, 3, 'symmetric')
jnp.pad(x, 1, 'mean'); jnp.pad(x, 2, 'linear_ramp'); lax.pad(x, 1.0, [(1, -1, 2), (0, b, 0)]); jnp.resize(x, (n, 3))
jnp.insert(v, 0, 1.0); jnp.delete(v, 0); jnp.diff(x); jnp.diff(x, 2, 0); jnp.ediff1d(v); jnp.gradient(jnp.tile(v, 3))
jnp.trapezoid(x); jnp.unwrap(4 * x); lax.collapse(m, 0, 2); lax.slice_in_dim(x, 1, b); lax.index_in_dim(x, -1)
lax.index_in_dim(x, b - 1); lax.split(x, (1, b - 1)); jnp.packbits(x > 0)
"""

INDEXING = """
x[0]; x[-1]; x[2]; x[-3]; x[b - 1]; x[b // 2]; x[n]; x[:, 0]; x[1:]; x[:-1]; x[2:] - x[:-2]; x[:3] + x[-3:]; x[::2]
x[1::2]; x[::-1]; x[::-2]; x[-2::-1]; x[3:0:-1]; x[-2:0:-3]; x[1:-1]; x[2:5]; x[-5:-2]; x[:b // 2]; x[b // 2:]; x[:n]
x[..., None, 1:]; jnp.arange(9.0)[:b]; x[::n]; jnp.concatenate([v[:2], v[2:]]) + v; x[i]; x[i[0]]; x[i, 0]; x[i, i]
x[:, i]; x[np.array([0, -1])]; x[jnp.arange(b), i % n]; x[1:, i[0]]; y[0][i]; y[:, np.array([True, False, True, False])]
x[i[:, None], i]; x.at[i].get(mode='fill', fill_value=7); x[jax.ds(i[0], 1)]; x[jax.ds(0, b)]; x.at[0].set(1)
x.at[-1].add(2); x.at[2].set(3); x.at[1:].multiply(2); x.at[::2].set(0); x.at[::-1].add(x); x.at[:2, 1:].add(1)
x.at[i].add(x); x.at[i].set(1); x.at[i].max(x); x.at[i, i].min(v); x.at[i[0]].set(x[0]); x.at[:, b].set(4)
v.at[i].apply(jnp.sin); y.at[:, 1].set(v); jnp.zeros(5).at[i].add(v); jnp.take(x, i, 0); jnp.take(x, i)
jnp.take(x, i, 1, mode='wrap'); jnp.take(x, i, 0, mode='clip'); jnp.take_along_axis(x, (i % n)[:, None], 1)
jnp.put_along_axis(x, (i % n)[:, None], 0, 1, inplace=False); jnp.put(v, i, 1.0, mode='wrap', inplace=False)
jnp.choose(i % 2, [v, -v], mode='clip'); jnp.compress(v > 0, x, 0, size=b); jnp.nonzero(x > 0, size=b)
jnp.argwhere(v > 0, size=3); jnp.unravel_index(i, x.shape); jnp.ravel_multi_index((i, i), x.shape, mode='clip')
lax.dynamic_slice(x, (i[0], -1), (1, 1)); lax.dynamic_slice_in_dim(x, b - 1, 1)
lax.dynamic_slice_in_dim(jnp.tile(v, 2), i[0], b); lax.dynamic_index_in_dim(x, i[0])
lax.dynamic_update_slice(x, x[:1] * 2, (i[0], 0)); jax.vmap(lambda row, j: row[j])(x, i)
jax.vmap(lambda row, j: row.at[j].set(0))(x, i)
jax.vmap(lambda row, j: lax.dynamic_update_slice(row, row[:1], (j,)))(x, i); jax.ops.segment_sum(x, i % 3, 3)
jax.ops.segment_max(x, i % b, b)
"""

REDUCTIONS = """
x.sum(); x.mean(0); x.var(); x.std(1); jnp.tile(x, 2).var(1, ddof=1); x.prod(0); x.max(1); x.min(); x.argmax(0)
x.argmin(); (x > 0).all(1); jnp.ptp(x, 0); x[1:].sum(0); x.mean(where=x > -9); jnp.average(x, 0, v * v + 1)
jnp.nanmean(x, 0); jnp.nanvar(x); jnp.nanargmax(x, 1); jnp.count_nonzero(x, 0); i.mean(); x.cumsum(0); x.cumsum()
x.cumprod(1); y.cumsum(1); lax.cummax(x, 1, True); lax.cumlogsumexp(x, 1); jnp.cumulative_sum(v, include_initial=True)
lax.reduce(x, 0.0, lambda p, q: p + q, (0,)); lax.reduce(y, 0.0, lambda p, q: p + q, (1,)); jnp.add.reduce(x)
jnp.maximum.accumulate(x); (x + 1j).prod(0); jnp.sort(x); jnp.sort(y); jnp.argsort(x, 0); jnp.sort(v, descending=True)
jnp.lexsort((v, i)); lax.top_k(x, 1); lax.top_k(y, 2); lax.top_k(x, n); lax.top_k(jnp.tile(x, 16), 12)
lax.approx_max_k(x, 1); jnp.partition(y, 1); jnp.median(x, 0); jnp.median(y, 1); jnp.quantile(x, 0.3)
jnp.nanmedian(x, 1); jnp.searchsorted(jnp.sort(v), x); jnp.searchsorted(y[0].sort(), v)
jnp.digitize(v, jnp.arange(3.0)); jnp.interp(x, jnp.arange(b) - 1.0, v); jnp.interp(v, jnp.arange(4.0), y[0])
jnp.isin(i, i[:2]); jnp.unique(i, size=3); jnp.unique(i, size=b, fill_value=0); jnp.bincount(i % 3, length=3)
jnp.bincount(i % b, length=b); jnp.histogram(v, 3, (-3, 3)); jnp.cov(jnp.tile(y.T, 2))
jnp.corrcoef(jnp.concatenate([y, y + 1]).T); jnp.polyval(y[0], x); jnp.polyval(v, 0.5)
"""

PRODUCTS = """
x.T @ y; x @ x.T; v @ x; m @ m; jnp.dot(y, y[0]); jnp.vdot(x, x); jnp.outer(v, v); jnp.inner(x, x)
jnp.tensordot(x, y, (0, 0)); jnp.kron(x, y); jnp.cross(m[:, 0], m[:, 1]); jnp.einsum('bn,bk->nk', x, y)
jnp.einsum('bn,bk,b->kn', x, y, v); jnp.einsum('bii->b', m); jnp.einsum('...n,...n', x, x)
jnp.linalg.multi_dot([x.T, y, y.T]); jnp.vecdot(x, x); jnp.linalg.norm(x); jnp.linalg.norm(x, 1, 0); jnp.linalg.inv(m)
jnp.linalg.det(m); jnp.linalg.slogdet(m); jnp.linalg.solve(m, m); jnp.linalg.cholesky(m); jnp.linalg.qr(m)
jnp.linalg.eigvalsh(m); jnp.linalg.svd(m, compute_uv=False); jnp.linalg.pinv(m); jnp.linalg.matrix_power(m, 3)
jax.scipy.linalg.lu(m); jnp.linalg.solve(m[0], y.T[:3]); lax.linalg.triangular_solve(m, m, left_side=True, lower=True)
jax.vmap(jax.scipy.linalg.expm)(m / 9); jax.scipy.linalg.cho_solve((m, True), m)
jnp.linalg.cholesky(x @ x.T + jnp.eye(b)); jnp.linalg.solve(x @ x.T + jnp.eye(b), y); jnp.linalg.eigvalsh(x @ x.T)
jnp.linalg.svd(x, compute_uv=False); jnp.linalg.qr(x)[1]; jnp.linalg.slogdet(x @ x.T + jnp.eye(b)); jnp.fft.fft(y)
jnp.fft.irfft(jnp.fft.rfft(y)); jnp.fft.fft(x); jnp.fft.rfft(v); jnp.fft.fftshift(v); jnp.fft.fftfreq(b)
lax.conv(m[:, None], m[:1, None], (1, 1), 'SAME'); lax.conv(x[None, None], m[:1, None], (1, 1), 'SAME')
lax.conv(x[None, None], m[:1, None], (2, 2), 'SAME'); lax.conv(x[None, None], m[:1, None], (1, 2), 'VALID')
lax.conv_transpose(x[..., None], y[0, :3, None, None], (2,), 'SAME'); jnp.convolve(jnp.tile(v, 4), y[0])
jax.vmap(lambda k: lax.conv(k[None, None], k[None, None], (1, 1), 'SAME'))(m)
jax.vmap(lambda k: lax.conv(m[:1, None], k[None, None], (1, 1), 'SAME'))(m)
lax.reduce_window(m, -np.inf, lax.max, (1, 2, 2), (1, 2, 2), 'SAME')
lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2)); lax.reduce_window(x, 0.0, lax.add, (3, 3), (1, 2), 'SAME')
lax.reduce_window(x, 0.0, lax.add, (1, n), (1, 1)); lax.reduce_window(y, 1.0, lax.mul, (1, 2), (1, 2))
jax.image.resize(m, (b, 5, 5), 'linear'); jax.image.resize(x, (2 * b, 2 * n), 'nearest')
jax.image.resize(x, (2 * b, 3), 'linear')
"""

NETWORKS = """
nn.softmax(x); nn.log_softmax(x, 0); nn.softmax(x, where=x > -9); nn.relu(x); nn.gelu(x); nn.glu(y); nn.logsumexp(x, 1)
nn.standardize(y); nn.one_hot(i, 3); nn.one_hot(i, n); nn.dot_product_attention(*[x[..., None, None] * m[0]] * 3)
nn.dot_product_attention(*[x[..., None, None] * m[0]] * 3, is_causal=True, mask=(x > -9)[:, None, None])
nn.dot_product_attention(*[jnp.tile(m[:, :, None], (1, 200, 1, 1))] * 3, is_causal=True)
special.logsumexp(x, 0, b=x * x); special.gammaln(x * x + 1); special.ndtr(x); special.log_ndtr(x)
special.ndtri(nn.sigmoid(x)); special.gammainc(x * x + 1, 2.0); special.betainc(2.0, 3.0, nn.sigmoid(x))
special.zeta(x * x + 2, 1.0); special.expi(jnp.cos(x) + 2); special.i0e(x); special.multigammaln(v * v + 3, 2)
special.xlogy(x, x * x + 1); special.polygamma(1, x * x + 1); special.spence(x * x); special.hyp1f1(1.0, 2.0, x)
jax.scipy.stats.norm.logpdf(x); jax.scipy.stats.multivariate_normal.logpdf(m[:, 0], m[0, 0], m[0])
random.uniform(key, x.shape); random.normal(key, (b,)); random.bits(key, (b, 3)); random.bernoulli(key, 0.5, x.shape)
random.bernoulli(key, nn.sigmoid(x)); random.randint(key, (n,), 0, b); random.key_data(random.split(key, b))
random.key_data(random.fold_in(key, b)); jax.vmap(random.normal)(random.split(key, b)); random.categorical(key, x)
random.truncated_normal(key, -1, 1, (b,)); random.permutation(key, x); random.permutation(key, b)
random.choice(key, v, (3,)); random.choice(key, b, (n,), p=nn.softmax(v)); random.gamma(key, v * v + 1)
random.poisson(key, 3.0, (b,)); random.dirichlet(key, y * y + 1); random.gumbel(key, x.shape)
random.beta(key, 2.0, 3.0, (b,)); random.multivariate_normal(key, m[0, 0], m[0], (b,))
random.binomial(key, 9, 0.5, (b,)); random.normal(random.key(0, impl='rbg'), x.shape)
random.normal(random.PRNGKey(b), (2,)); jax.vmap(random.fold_in, (None, 0))(random.PRNGKey(0), i)
nn.initializers.normal()(key, x.shape); nn.initializers.lecun_normal()(key, x.shape)
"""

CONTROL = """
lax.scan(lambda c, row: (jnp.tanh(c + row), c), x[0], x)
lax.scan(lambda c, _: (c * 0.5 + b, c), v, length=n, reverse=True)
lax.scan(lambda c, row: (c + row, c), x[0], x[1:], unroll=2)
lax.scan(lambda c, row: (jnp.tanh(c @ (y.T @ y) / b + row), ()), y[0], y)[0]
lax.scan(lambda c, col: (c + col * n, c), v, y.T); lax.fori_loop(0, b, lambda j, c: c + x[j], x[0])
lax.fori_loop(0, i[0], lambda j, c: jnp.sin(c), x)
lax.while_loop(lambda c: c[0] < b, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))
lax.cond(v[0] > 0, lambda: x * b, lambda: jnp.ones((b, n))); lax.switch(b, [jnp.sin, jnp.cos, jnp.tanh], x)
lax.map(jnp.sum, x); lax.map(jnp.cumsum, x, batch_size=2); lax.associative_scan(jnp.add, x)
lax.associative_scan(jnp.add, y, axis=1); jax.vmap(lambda s: lax.cond(s > 0, jnp.sin, jnp.cos, s))(v)
jax.vmap(lambda s: lax.while_loop(lambda t: t < 2, lambda t: t + 1, s))(v); jax.vmap(lambda: n, axis_size=b)()
jax.vmap(lambda row: row / lax.psum(row * row + 1, 'r') + lax.pmean(row, 'r') + lax.axis_index('r'), axis_name='r')(x)
jax.vmap(jnp.outer, (None, 1))(v, x); jnp.vectorize(jnp.dot, signature='(k),(k)->()')(x, x)
jax.checkpoint(lambda z: jnp.sin(z @ z.T / n))(x); jax.jacfwd(jnp.sin)(v); jax.jacrev(lambda z: z.sum(0) * v[0])(x)
jax.hessian(lambda z: (z ** 3).sum())(v); jax.jvp(lambda z, j: z[j], (x, i), (x, lax.full(i.shape, 0, jax.float0)))[1]
jax.grad(lambda z, j: z[j].sum(), (0, 1), allow_int=True)(x, i)[0]; jax.linear_transpose(lambda z: z[1:], x)(x[1:])
jax.flatten_util.ravel_pytree((x, v))[0]; (lambda p: p[1](p[0]))(jax.flatten_util.ravel_pytree((x, v)))
jax.pure_callback(lambda z: z * 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
jax.eval_shape(jnp.transpose, x).shape[0] * x; jnp.apply_along_axis(jnp.cumsum, 0, x)
"""

GROUPS = {name: text for name, text in dict(globals()).items() if name.isupper()}
CASES = [case.strip() for text in GROUPS.values() for line in text.strip().splitlines() for case in line.split(";")]

# What has to be compiled again for each size.
PER_SIZE = ("x[::n]", "eigvalsh(x", "batch_size=2", "svd(x", "qr(x", "fft(x", "rfft(v", "'VALID'", "pure_callback")
