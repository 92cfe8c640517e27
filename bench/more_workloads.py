"""Programs of other shapes, layouts and dtypes than `workloads.py`. Run them with `--suite more_workloads`."""

from library import dense, integers, jax, jnp, lax, normal, np, workload


def doubles(*shape, scale=1.0):
    jax.config.update("jax_enable_x64", True)
    return normal(*shape, scale=scale).astype(np.float64)


def convolve(x, w, stride=1, layout=("NCHW", "OIHW", "NCHW"), groups=1):
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


@workload
def nchw_network_grad():
    def loss(ws, x):
        x = jax.nn.relu(convolve(x, ws[0]))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        x = jnp.tanh(convolve(x, ws[1], 2))
        return (x**2).mean()

    return jax.grad(loss), ([normal(32, 3, 5, 5, scale=0.1), normal(48, 32, 3, 3, scale=0.05)], normal(16, 3, 44, 44))


@workload
def depthwise_grad():
    def loss(x, w):
        return (convolve(x, w, 1, ("NHWC", "HWIO", "NHWC"), 96) ** 2).mean()

    return jax.grad(loss, (0, 1)), (normal(4, 28, 28, 96), normal(3, 3, 1, 96))


@workload
def bfloat16_mlp():
    def forward(params, x):
        for w, b in params:
            x = jax.nn.silu(jnp.matmul(x.astype("bfloat16"), w, preferred_element_type="float32") + b)
        return x.mean(0)

    return forward, ([(w.astype(jnp.bfloat16), b) for w, b in dense(512, 1024, 512)], normal(256, 512))


@workload
def decoding():
    heads, width, length = 4, 256, 96

    def decode(params, x):
        def token(state, position):
            x, keys, values = state
            q, k, v = jnp.split((x @ params["qkv"]).reshape(heads, -1), 3, -1)
            keys, values = keys.at[:, position].set(k), values.at[:, position].set(v)
            scores = jnp.where(jnp.arange(length) <= position, jnp.einsum("hd,htd->ht", q, keys) / 8, -jnp.inf)
            x = x + jnp.einsum("ht,htd->hd", jax.nn.softmax(scores), values).reshape(-1) @ params["out"]
            x = x + jax.nn.gelu(params["up"] @ x) @ params["down"]
            return (0.3 * x * lax.rsqrt((x**2).mean()), keys, values), x

        empty = jnp.zeros((heads, length, width // heads))
        return lax.scan(token, (x, empty, empty), jnp.arange(length))[1]

    shapes = dict(qkv=(width, 3 * width), out=(width, width), up=(1024, width), down=(1024, width))
    return decode, ({name: normal(*shape, scale=0.02) for name, shape in shapes.items()}, normal(width))


@workload
def message_passing_grad():
    def loss(params, x, senders, receivers):
        for w, b in params:
            messages = jnp.tanh((x[senders] - x[receivers]) @ w + b)
            x = x + 0.1 * jax.ops.segment_sum(messages, receivers, len(x))
        return (x**2).mean()

    return jax.grad(loss), (dense(24, 24, 24), normal(5000, 24), integers(5000, 40_000), integers(5000, 40_000))


@workload
def metropolis_chains():
    def chain(key, x):
        def density(x):
            return -(x**2).sum() / 2 - jnp.log1p(x[0] ** 2)

        def step(x, key):
            move, accept = jax.random.split(key)
            proposal = x + 0.5 * jax.random.normal(move, x.shape)
            return jnp.where(jnp.log(jax.random.uniform(accept)) < density(proposal) - density(x), proposal, x), x

        return lax.scan(step, x, jax.random.split(key, 300))[1].mean(0)

    return lambda xs: jax.vmap(chain)(jax.random.split(jax.random.key(0), len(xs)), xs), (normal(64, 5),)


@workload
def wave_equation():
    def step(_, state):
        u, v = state
        laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
        v = v + 0.1 * laplacian
        return u + 0.1 * v, v

    return lambda u: lax.fori_loop(0, 60, step, (u, jnp.zeros_like(u))), (normal(301, 333),)


@workload
def game_of_life():
    def step(_, board):
        padded = jnp.pad(board, 1)
        around = sum(padded[i : i + 400, j : j + 400] for i in range(3) for j in range(3)) - board
        return ((around == 3) | ((around == 2) & (board == 1))).astype(board.dtype)

    return lambda board: lax.fori_loop(0, 40, step, board), (integers(2, 400, 400),)


@workload
def mandelbrot():
    def escape(c):
        def step(state):
            return state[0] ** 2 + c, state[1] + 1

        def inside(state):
            return (state[0].real ** 2 + state[0].imag ** 2 < 4) & (state[1] < 30)

        return lax.while_loop(inside, step, (0j * c, 0))[1]

    def mean_escape(x, y):
        return jax.vmap(jax.vmap(escape))(x[None] + 1j * y[:, None]).mean()

    return mean_escape, (np.linspace(-2, 1, 500, dtype=np.float32), np.linspace(-1, 1, 400, dtype=np.float32))


@workload
def gru_grad():
    def loss(params, xs):
        (wx, b), (wh, _) = params

        def cell(h, x):
            (r1, z1, n1), (r2, z2, n2) = jnp.split(x @ wx + b, 3, -1), jnp.split(h @ wh, 3, -1)
            z = jax.nn.sigmoid(z1 + z2)
            h = z * h + (1 - z) * jnp.tanh(n1 + jax.nn.sigmoid(r1 + r2) * n2)
            return h, h

        return (lax.scan(cell, jnp.zeros((5, 50)), xs)[1] ** 2).mean()

    return jax.grad(loss), (dense(11, 150) + dense(50, 150), normal(300, 5, 11))


@workload
def batch_norm_grad():
    def loss(x, gain):
        y = (x - x.mean((0, 2, 3), keepdims=True)) / jnp.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)
        return (jnp.sin(y * gain[:, None, None])).sum()

    return jax.grad(loss, (0, 1)), (normal(32, 48, 27, 27), normal(48))


@workload
def k_means():
    def step(centres, x):
        nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = jnp.bincount(nearest, length=len(centres))
        return jax.ops.segment_sum(x, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

    return step, (normal(37, 10), normal(30_001, 10))


@workload
def top_k_and_row_sort():
    return lambda x: (lax.top_k(x, 10), jnp.sort(x[:, :200], -1)), (normal(256, 4000),)


@workload
def row_cumsum():
    return lambda x: (jnp.cumsum(x, 0), jnp.cumsum(x, 1)), (normal(1000, 777),)


@workload
def permute_axes():
    return lambda x: x.transpose(2, 0, 3, 1) * 2, (normal(30, 50, 20, 70),)


@workload
def skinny_products():
    return lambda a, v, w, p: (a @ v, w @ a, a.T @ p), (normal(4001, 1003), normal(1003), normal(4001), normal(4001, 5))


@workload
def small_solves():
    def solve(a, b):
        return jnp.linalg.solve(a @ a.mT + 4 * jnp.eye(4), b[..., None]), jnp.linalg.cholesky(a @ a.mT + jnp.eye(4))

    return solve, (normal(10_000, 4, 4), normal(10_000, 4))


@workload
def viterbi():
    def decode(moves, scores):
        def step(best, score):
            options = best[:, None] + moves
            return options.max(0) + score, options.argmax(0)

        return lax.scan(step, scores[0], scores[1:])[0]

    return decode, (normal(20, 20), normal(5000, 20))


@workload
def spectrum():
    return lambda x, y: (abs(jnp.fft.rfft(x)), jnp.fft.fft2(y)), (normal(256, 2048), normal(300, 256))


@workload
def n_body_float64():
    def step(_, state):
        x, v = state
        apart = x[None] - x[:, None]
        v = v + 1e-3 * (apart / ((apart**2).sum(-1, keepdims=True) + 0.1) ** 1.5).sum(1)
        return x + 1e-3 * v, v

    return lambda x, v: lax.fori_loop(0, 10, step, (x, v)), (doubles(300, 3), doubles(300, 3))


@workload
def gaussian_process_float64():
    def loss(scale, x, y):
        kernel = jnp.exp(-((x[:, None] - x) ** 2).sum(-1) / scale) + 0.1 * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        return y @ jax.scipy.linalg.cho_solve((factor, True), y) + 2 * jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(loss), (np.float64(2), doubles(400, 4), doubles(400))


@workload
def pendulums_float64():
    def swing(state):
        def step(state, _):
            angle, speed = state
            speed = speed - 0.01 * jnp.sin(angle)
            return jnp.stack([angle + 0.01 * speed, speed]), None

        return lax.scan(step, state, length=1000)[0]

    return jax.vmap(swing), (doubles(500, 2),)
