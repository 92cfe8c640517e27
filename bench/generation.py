#!/usr/bin/env python3
"""Greedy generation from GPT-2 with a key-value cache: Cotan in float32 and int8, the same code on JAX, and PyTorch.

    generation.py [SIDE ...] [--torch-python PATH] [--rounds N] [--batch N] [--prompt N] [--tokens N] [--model NAME]

It needs Cotan's `finetune` extra, and `torch` and `transformers` for the side named `pytorch`, which is Transformers'
own model in a bare loop. Each side runs in a fresh process; the best call counts. The float32 sides must all
choose the same tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
SIDES = "cotan", "int8", "jax", "pytorch"


def prepare(args, scratch):
    """Write the prompts and the parameters where a process without Cotan can read them."""
    from gpt2 import files

    from cotan.toolkit import utils

    folder = files.find_model(args.model)
    params, config = files.load_model(folder)
    text = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    tokens = np.resize(np.array(files.load_tokenizer(folder).encode(text).ids, np.int32), (args.batch + 4, args.prompt))
    np.savez(scratch / "params.npz", **utils.flatten_tree(params))
    job = {"folder": str(folder), "config": config, "count": args.tokens}
    (scratch / "job.json").write_text(json.dumps(job | {"sample": tokens[:4].tolist(), "prompt": tokens[4:].tolist()}))


def on_pytorch(job):
    import torch
    import transformers

    network = transformers.GPT2LMHeadModel.from_pretrained(job["folder"]).eval()

    @torch.inference_mode()
    def generate():
        tokens, cache, chosen = torch.tensor(job["prompt"]), None, []
        for _ in range(job["count"]):
            result = network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(-1), result.past_key_values
            chosen.append(tokens)
        return torch.cat(chosen, 1).tolist()

    return generate


def on_arrays(side, job, scratch):
    if side == "jax":
        sys.modules["cotan"] = __import__("jax")
    from gpt2 import model

    import cotan as jax

    params = {}
    for name, array in np.load(scratch / "params.npz").items():
        *branches, last = name.split("/")
        node = params
        for branch in branches:
            node = node.setdefault(branch, {})
        node[last] = jax.device_put(array)
    params["h"] = [params["h"][str(layer)] for layer in range(len(params["h"]))]
    config, linear = model.Config(*job["config"]), model.float_linear
    if side == "int8":
        from gpt2 import int8

        params, linear = int8.quantize(params, np.array(job["sample"], np.int32), config), int8.linear
    params, prompt, key = jax.block_until_ready((params, jax.numpy.array(job["prompt"]), jax.random.key(0)))
    return lambda: model.generate(params, prompt, key, config, job["count"], linear=linear).tolist()


def measure(side, scratch):
    job = json.loads((scratch / "job.json").read_text())
    generate, seconds = on_pytorch(job) if side == "pytorch" else on_arrays(side, job, scratch), []
    for _ in range(4):
        start = time.perf_counter()
        tokens = generate()
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "run": min(seconds[1:]), "tokens": tokens}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=f"any of {', '.join(SIDES)}; all by default")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {"rounds": 2, "batch": 1, "prompt": 32, "tokens": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return print(json.dumps(measure(args.sides[0], args.measure)))
    if set(args.sides) - set(SIDES):
        parser.error(f"the sides are {', '.join(SIDES)}")

    results = {side: [] for side in dict.fromkeys(["cotan", *(args.sides or SIDES)])}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(args, Path(scratch))
        for side in [*results] * args.rounds:
            command = [args.torch_python if side == "pytorch" else sys.executable, __file__, side, "--measure", scratch]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
            results[side].append(json.loads(done.stdout.splitlines()[-1]))

    best = {side: min(result["run"] for result in rounds) for side, rounds in results.items()}
    print(f"{args.model}: batch {args.batch}, {args.prompt} tokens of prompt, {args.tokens} generated")
    print("| side | ms a token | time over Cotan's float32 | first call, s |\n|---|--:|--:|--:|")
    for side, rounds in results.items():
        print(
            f"| {side} | {1e3 * best[side] / args.tokens:.2f} | {best[side] / best['cotan']:.2f} | {rounds[0]['first']:.2f} |"
        )
    expected = results["cotan"][0]["tokens"]
    if differing := [side for side, rounds in results.items() if side != "int8" and rounds[0]["tokens"] != expected]:
        sys.exit(f"{' and '.join(differing)} chose other tokens than Cotan")


if __name__ == "__main__":
    main()
