"""Programs written against the JAX API, as its users write them."""

from library import dense, integers, jax, jnp, lax, normal, np, workload


def mlp(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    w, b = params[-1]
    return x @ w + b


def cross_entropy(logits, labels):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)
    return -picked.mean()


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return gain * centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def sgd_step(loss):
    def step(params, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return value, grads, jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

    return step


# Single kernels


@workload
def gelu():
    return lambda x, b: jax.nn.gelu(x + b), (normal(2048, 1024), normal(1024))


@workload
def softmax():
    return jax.nn.softmax, (normal(2048, 1024),)


@workload
def layer_norm_grad():
    def loss(x, gain, target):
        return ((layer_norm(x, gain) - target) ** 2).sum()

    return jax.grad(loss, (0, 1)), (normal(2048, 768), normal(768), normal(2048, 768))


@workload
def column_moments():
    return lambda x: (x.mean(0), x.var(0), x.max(0)), (normal(8192, 512),)


@workload
def transpose_add():
    return lambda x: x + x.T, (normal(2000, 2000),)


@workload
def matmul():
    return jnp.matmul, (normal(1024, 1024), normal(1024, 1024))


@workload
def small_batched_matmul():
    return jnp.matmul, (normal(8192, 12, 12), normal(8192, 12, 12))


@workload
def convolution_grad():
    def loss(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (y**2).mean()

    return jax.grad(loss, (0, 1)), (normal(16, 32, 32, 64), normal(3, 3, 64, 64, scale=0.05))


@workload
def attention_grad():
    def loss(q, k, v):
        return (jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2).sum()

    return jax.grad(loss, (0, 1, 2)), tuple(normal(1, 1024, 8, 64) for _ in range(3))


@workload
def argsort():
    return jnp.argsort, (normal(500_000),)


@workload
def cumsum():
    return jnp.cumsum, (normal(2_000_000),)


@workload
def segment_sum():
    return lambda x, i: jax.ops.segment_sum(x, i, 10_000), (normal(200_000, 32), integers(10_000, 200_000))


@workload
def random_normal():
    return lambda seed: jax.random.normal(jax.random.key(seed), (2_000_000,)), (np.int32(7),)


# Neural networks


@workload
def mlp_step():
    step = sgd_step(lambda p, x, y: cross_entropy(mlp(p, x), y))
    return step, (dense(784, 512, 512, 10), normal(128, 784), integers(10, 128))


@workload
def transformer_step():
    vocabulary, width, heads, length, depth = 2048, 256, 4, 128, 4

    def weight(m, n):
        return normal(m, n, scale=m**-0.5)

    def block(x, p):
        qkv = (layer_norm(x, p["gain1"]) @ p["qkv"]).reshape(*x.shape[:2], 3, heads, -1)
        q, k, v = qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(layer_norm(x, p["gain2"]) @ p["up"]) @ p["down"]

    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]] + params["position"]
        for p in params["blocks"]:
            x = block(x, p)
        return cross_entropy(x @ params["embed"].T, tokens[:, 1:])

    blocks = [
        dict(
            gain1=1 + normal(width, scale=0.1),
            gain2=1 + normal(width, scale=0.1),
            qkv=weight(width, 3 * width),
            out=weight(width, width),
            up=weight(width, 4 * width),
            down=weight(4 * width, width),
        )
        for _ in range(depth)
    ]
    params = dict(
        embed=normal(vocabulary, width, scale=0.05), position=normal(length, width, scale=0.05), blocks=blocks
    )
    return sgd_step(loss), (params, integers(vocabulary, 8, length + 1))


@workload
def lstm_grad():
    def loss(params, xs):
        ((w, b),) = params

        def cell(state, x):
            h, c = state
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w + b, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        start = jnp.zeros((16, 128))
        return (lax.scan(cell, (start, start), xs)[1] ** 2).mean()

    return jax.grad(loss), (dense(32 + 128, 512), normal(200, 16, 32))


@workload
def per_example_gradient_norms():
    def norm(params, x, y):
        grads = jax.grad(lambda p: cross_entropy(mlp(p, x), y))(params)
        return jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))

    return jax.vmap(norm, (None, 0, 0)), (dense(128, 128, 128, 10), normal(256, 128), integers(10, 256))


@workload
def maml_grad():
    def loss(params, x, y):
        return ((mlp(params, x) - y) ** 2).mean()

    def adapted_loss(params, x1, y1, x2, y2):
        adapted = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x1, y1))
        return loss(adapted, x2, y2)

    def meta_loss(params, *tasks):
        return jax.vmap(adapted_loss, (None, 0, 0, 0, 0))(params, *tasks).mean()

    return jax.grad(meta_loss), (dense(1, 40, 40, 1), *(normal(32, 20, 1) for _ in range(4)))


# Science and statistics


@workload
def ode_grad():
    def rate(y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def loss(p):
        def rk4(y, _, h=0.001):
            k1 = rate(y, p)
            k2 = rate(y + h / 2 * k1, p)
            k3 = rate(y + h / 2 * k2, p)
            k4 = rate(y + h * k3, p)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), y

        return (lax.scan(rk4, jnp.ones(2), length=5000)[1] ** 2).mean()

    return jax.grad(loss), (np.float32([1.5, 1.0, 1.0, 3.0]),)


@workload
def leapfrog():
    def trajectory(q, p, x, y):
        force = jax.grad(lambda q: jax.nn.log_sigmoid(y * (x @ q)).sum() - (q**2).sum() / 2)

        def step(_, state, h=0.001):
            q, p = state
            p = p + h * force(q)
            return q + h * p, p

        return lax.fori_loop(0, 500, step, (q, p))

    return trajectory, (normal(25, scale=0.1), normal(25), normal(1000, 25), np.sign(normal(1000)))


@workload
def kalman_filter():
    def log_likelihood(a, c, ys):
        def step(state, y):
            mean, cov = state
            mean, cov = a @ mean, a @ cov @ a.T + 0.1 * jnp.eye(6)
            s, error = c @ cov @ c.T + jnp.eye(3), y - c @ mean
            gain = jnp.linalg.solve(s, c @ cov).T
            score = error @ jnp.linalg.solve(s, error) + jnp.linalg.slogdet(s)[1]
            return (mean + gain @ error, cov - gain @ s @ gain.T), -score / 2

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), ys)[1].sum()

    return log_likelihood, (normal(6, 6, scale=0.25), normal(3, 6), normal(2000, 3))


@workload
def pair_forces():
    def energy(x):
        squared = ((x[:, None] - x[None]) ** 2).sum(-1)
        return lax.rsqrt(squared + 0.01).sum()

    return jax.grad(energy), (normal(1500, 3),)


@workload
def heat_equation():
    def step(_, u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    return lambda u: lax.fori_loop(0, 100, step, u), (normal(512, 512),)


@workload
def collatz_lengths():
    def length(n):
        def step(state):
            n, count = state
            return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    return jax.vmap(length), (np.arange(1, 100_001, dtype=np.int32),)


@workload
def edit_distance():
    def distance(a, b):
        def row(i, table):
            def cell(j, table):
                swap = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
                return table.at[i, j].set(jnp.minimum(swap, 1 + jnp.minimum(table[i - 1, j], table[i, j - 1])))

            return lax.fori_loop(1, len(b) + 1, cell, table)

        table = jnp.arange(len(a) + 1)[:, None] + jnp.arange(len(b) + 1)
        return lax.fori_loop(1, len(a) + 1, row, table)[-1, -1]

    return distance, (integers(4, 400), integers(4, 400))


@workload
def hessian():
    def function(x, params):
        return jax.nn.logsumexp(mlp(params, x)) + (100 * (x[1:] - x[:-1] ** 2) ** 2).sum()

    return jax.hessian(function), (normal(256), dense(256, 256, 64))
