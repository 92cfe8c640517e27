"""Programs as users of Equinox, Lineax, Optimistix and Diffrax write them. They run on JAX or on the alias.

Usage: equinox_family.py OUTPUT.npz [NAME ...]. Each result is saved under its program's name and its place in the tree.
"""

import sys

import diffrax as dfx
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jax.random as jr
import lineax as lx
import numpy as np
import optax
import optimistix as optx

PROGRAMS = {}
TALL = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
SQUARE = TALL.T @ TALL + np.eye(4, dtype=np.float32)
TIMES = np.linspace(0, 2, 9, dtype=np.float32)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def training_step():
    model = eqx.nn.MLP(4, 1, 8, 2, key=jr.key(0))
    optimiser = optax.adam(1e-2)
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x[:, :1]) ** 2))(model)
        updates, state = optimiser.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    losses = []
    for _ in range(20):
        model, state, loss = step(model, state, TALL)
        losses.append(loss)
    return jnp.stack(losses)


@program
def layers():
    keys = jr.split(jr.key(1), 5)
    image, sequence = jr.normal(keys[0], (2, 3, 8, 8)), jnp.asarray(TALL)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
    convolution, pool = eqx.nn.Conv2d(3, 4, 3, key=keys[1]), eqx.nn.MaxPool2d(2, 2)
    attention, cell = eqx.nn.MultiheadAttention(2, 4, key=keys[2]), eqx.nn.GRUCell(4, 3, key=keys[3])

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(parts):
        convolution, attention, cell = parts
        features, _ = jax.vmap(lambda x: norm(convolution(x), state), axis_name="batch")(image)
        mixed = eqx.nn.Dropout(0.2)(attention(sequence, sequence, sequence), key=keys[4])
        hidden, _ = jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(3), mixed)
        return jnp.mean(jax.vmap(pool)(features) ** 2) + hidden.sum()

    return loss((convolution, attention, cell))


@program
def filtered_transformations():
    ensemble = eqx.filter_vmap(lambda key: eqx.nn.MLP(4, 2, 5, 1, jnp.tanh, key=key))(jr.split(jr.key(2), 3))
    model, x = eqx.nn.MLP(4, "scalar", 5, 1, jnp.tanh, key=jr.key(3)), jnp.asarray(TALL[0])
    return (
        eqx.filter_vmap(lambda m: m(x))(ensemble),
        eqx.filter_jvp(lambda x, n: (model(x) * n, "label"), (x, 2), (x, None))[1][0],
        eqx.filter_hessian(model)(x),
        eqx.filter_grad(lambda m: eqx.filter_checkpoint(m)(x))(model),
        eqx.filter_closure_convert(model, x)(x),
        eqx.filter_eval_shape(model, x).size,
        eqx.filter_jit(model).lower(x).compile()(x),
    )


@program
def error_if():
    def root(x):
        return jnp.sqrt(eqx.error_if(x, x < 0, "a negative number"))

    def fails(function, x):
        try:
            eqx.filter_jit(function)(jnp.asarray(x))
        except eqx.EquinoxRuntimeError as error:
            return "a negative number" in str(error)
        return False

    cases = [(root, 4.0), (root, -4.0), (jax.vmap(root), [1.0, 4.0]), (jax.vmap(root), [1.0, -4.0])]
    return np.array([fails(*case) for case in [*cases, (jax.grad(root), 4.0), (jax.grad(root), -4.0)]])


@program
def internal_loops():
    def power(x, kind):
        body = lambda carry: (carry[0] + 1, carry[1] * x)
        return eqxi.while_loop(lambda carry: carry[1] < 20, body, (0, x), max_steps=16, kind=kind)[1]

    xs = jnp.array([1.5, 3.0])
    cube = eqxi.noinline(lambda x: x**3)
    return (
        [jax.jit(jax.vmap(jax.value_and_grad(lambda x: power(x, kind))))(xs) for kind in ("checkpointed", "bounded")],
        jax.jit(jax.grad(lambda x: cube(x) + cube(2 * x)))(jnp.array(2.0)),
    )


@program
def least_squares():
    def solve(matrix, vector):
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), vector, lx.AutoLinearSolver(well_posed=None)).value

    matrix, vector = jnp.asarray(TALL), jnp.arange(7.0)
    return solve(matrix, vector), jax.jit(jax.grad(lambda *args: solve(*args).sum(), (0, 1)))(matrix, vector)


@program
def linear_solvers():
    tolerance = {"rtol": 1e-5, "atol": 1e-5}
    iterative = [lx.CG(**tolerance), lx.GMRES(**tolerance), lx.BiCGStab(**tolerance), lx.LSMR(**tolerance)]

    def total(scale, solver):
        shape = jax.ShapeDtypeStruct((4,), jnp.float32)
        operator = lx.FunctionLinearOperator(lambda x: scale * (SQUARE @ x), shape, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, jnp.arange(4.0), solver).value.sum()

    batched = eqx.filter_jit(eqx.filter_vmap(jax.value_and_grad(total)))
    return [batched(jnp.array([1.0, 2.0]), solver) for solver in (lx.LU(), lx.Cholesky(), lx.SVD(), *iterative)]


@program
def root_find():
    def cube_root(a):
        return optx.root_find(lambda y, a: y**3 - a, optx.Newton(1e-6, 1e-6), jnp.array(1.0), a).value

    return jax.jit(jax.vmap(jax.value_and_grad(cube_root)))(jnp.array([8.0, 27.0]))


@program
def optimisers():
    def residuals(p, rate):
        return p[0] * jnp.exp(-p[1] * TIMES) - 2 * jnp.exp(-rate * TIMES)

    def fit(rate, solver):
        return optx.least_squares(residuals, solver, jnp.ones(2), rate, throw=False).value

    solvers = [optx.LevenbergMarquardt, optx.Dogleg, optx.BFGS, optx.LBFGS]
    bisection = optx.root_find(
        lambda y, _: jnp.cos(y) - y, optx.Bisection(1e-6, 1e-6), 0.5, options={"lower": 0, "upper": 1}
    )
    return (
        [jax.jvp(lambda rate: fit(rate, solver(1e-6, 1e-6)), (jnp.array(0.7),), (1.0,)) for solver in solvers],
        bisection.value,
        optx.fixed_point(lambda y, _: jnp.cos(y), optx.FixedPointIteration(1e-6, 1e-6), jnp.array(0.5)).value,
    )


def decay(rate, solver=None, **options):
    term, controller = dfx.ODETerm(lambda t, y, rate: -rate * y), dfx.PIDController(1e-5, 1e-6)
    options = {"stepsize_controller": controller, "saveat": dfx.SaveAt(ts=TIMES)} | options
    return dfx.diffeqsolve(term, solver or dfx.Tsit5(), 0.0, 2.0, 0.1, jnp.ones(2), rate, **options)


@program
def adaptive_ode():
    return jax.jit(jax.vmap(jax.value_and_grad(lambda rate: decay(rate).ys[:, 0].sum())))(jnp.array([0.5, 2.0]))


@program
def adjoints():
    def total(adjoint, solver=None):
        return lambda rate: decay(rate, solver, adjoint=adjoint).ys.sum()

    rate = jnp.array(0.5)
    return (
        jax.grad(total(dfx.BacksolveAdjoint()))(rate),
        jax.grad(total(dfx.DirectAdjoint(), dfx.Bosh3()))(rate),
        jax.jacfwd(total(dfx.ForwardMode()))(rate),
        jax.grad(total(dfx.RecursiveCheckpointAdjoint(), dfx.Kvaerno5()))(rate),
    )


@program
def events_and_dense_output():
    def half_life(rate):
        event = dfx.Event(lambda t, y, args, **_: y[0] - 0.5, optx.Newton(1e-5, 1e-5))
        return decay(rate, event=event, saveat=dfx.SaveAt(t1=True)).ts[0]

    dense = decay(jnp.array(0.5), saveat=dfx.SaveAt(dense=True))
    return jax.value_and_grad(half_life)(jnp.array(1.5)), dense.evaluate(1.234), dense.derivative(1.234)


@program
def sde():
    noise = dfx.VirtualBrownianTree(0.0, 1.0, 1e-3, (), jr.key(4))

    def final(volatility):
        terms = dfx.MultiTerm(dfx.ODETerm(lambda t, y, _: -y), dfx.ControlTerm(lambda t, y, _: volatility * y, noise))
        return dfx.diffeqsolve(terms, dfx.Heun(), 0.0, 1.0, 0.01, jnp.array(1.0)).ys[0]

    return *jax.jit(jax.value_and_grad(final))(0.3), noise.evaluate(0.0, 1.0)


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:] or PROGRAMS:
        results |= {f"{name}.{n}": np.asarray(x) for n, x in enumerate(jax.tree.leaves(PROGRAMS[name]()))}
    np.savez(sys.argv[1], **results)
