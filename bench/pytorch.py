#!/usr/bin/env python3
"""Three of the workloads in PyTorch, eager and compiled, beside Cotan and JAX in one run.

    pytorch.py [--torch-python PATH] [--rounds N]

It needs `torch==2.13.0`, and a C++ compiler for `torch.compile`. The inputs are those of `workloads.py`.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import compare
import numpy as np

NAMES = "mlp_step", "transformer_step", "convolution_grad"


def programs():
    """For each workload, its loss, and how many of its arguments are differentiated."""
    import torch
    from torch.nn import functional

    def mlp(params, x, y):
        for w, b in params[:-1]:
            x = torch.tanh(x @ w + b)
        return functional.cross_entropy(x @ params[-1][0] + params[-1][1], y.long())

    def transformer(params, tokens):
        tokens = tokens.long()
        x = params["embed"][tokens[:, :-1]] + params["position"]
        for p in params["blocks"]:
            qkv = functional.layer_norm(x, x.shape[-1:], p["gain1"]) @ p["qkv"]
            q, k, v = qkv.reshape(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.transpose(1, 2).reshape(x.shape) @ p["out"]
            hidden = functional.layer_norm(x, x.shape[-1:], p["gain2"]) @ p["up"]
            x = x + functional.gelu(hidden, approximate="tanh") @ p["down"]
        return functional.cross_entropy((x @ params["embed"].T).flatten(0, 1), tokens[:, 1:].flatten())

    def convolution(x, w):
        return (functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1) ** 2).mean()

    return dict(zip(NAMES, [(mlp, 1), (transformer, 1), (convolution, 2)]))


def measure(name, mode, path):
    import torch
    from torch.utils import _pytree

    (loss, count), (args, expected) = programs()[name], pickle.loads(Path(path).read_bytes())
    args = _pytree.tree_map(torch.from_numpy, args)
    leaves = [x.requires_grad_() for x in _pytree.tree_leaves(args[:count])]

    def descend(leaves, grads):
        return [torch.add(p, g, alpha=-0.01) for p, g in zip(leaves, grads)]

    if mode == "compiled":
        loss, descend = torch.compile(loss), torch.compile(descend)

    def step():
        value = loss(*args)
        grads = torch.autograd.grad(value, leaves)
        with torch.no_grad():
            return (value, grads, descend(leaves, grads)) if count == 1 else grads

    start = time.perf_counter()
    result = step()[0].detach().numpy()
    first = time.perf_counter() - start
    assert np.abs(result - expected).max() <= compare.TOLERANCE * np.abs(expected).max()
    return {"run": compare.seconds_per_call(step, 2), "first": first}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))

    import workloads  # noqa: F401
    from library import WORKLOADS, jax

    print("| run ms (first call, s) | Cotan | JAX | PyTorch | `torch.compile` |\n|---|--:|--:|--:|--:|")
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            function, args = WORKLOADS[name]()
            inputs = Path(folder, "inputs")
            inputs.write_bytes(pickle.dumps((args, np.array(jax.jit(function)(*args)[0]))))

            def in_torch(mode, name=name, inputs=inputs):
                with tempfile.TemporaryDirectory() as cache:
                    command = ["env", f"TORCHINDUCTOR_CACHE_DIR={cache}", options.torch_python, __file__]
                    return json.loads(subprocess.check_output([*command, "--measure", name, mode, inputs]))

            words = "--measure", name, str(Path(folder, "outputs.npz"))
            rounds = [
                [compare.child(sys.executable, library, *words) for library in ("cotan", "jax")]
                + [in_torch(mode) for mode in ("eager", "compiled")]
                for _ in range(options.rounds)
            ]
        cells = [
            f"{min(r['run'] for r in side) * 1e3:.3g} ({min(r['first'] for r in side):.2f})" for side in zip(*rounds)
        ]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
