"""Fine-tune GPT-2 on a text file with LoRA, merge the result, quantise it to int8, and generate text.

    pip install -e ".[finetune]"
    python examples/finetune.py TEXT_FILE

A run that is stopped, however abruptly, carries on from its last checkpoint when the command is repeated.
"""

import argparse
import functools
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import cotan as jax
from cotan.toolkit import checkpoints, data, implicit, lora, losses, optimizers, utils

try:
    from gpt2 import files, int8, model
    from gpt2.files import InputError
except ModuleNotFoundError as error:
    sys.exit(f'error: {error}. In Cotan\'s folder, run: pip install -e ".[finetune]"')

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_VERSION = 1
FEWEST_TOKENS = 100
MOST_HELD_BACK = 2048  # tokens; a tenth of the text is held back, up to this many
ADAPTED = ["c_attn", "c_fc", "c_proj"]
TRAINING_OPTIONS = "epochs", "steps", "batch_size", "length", "rank", "learning_rate", "seed"


def at_least(lowest: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= kind(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be at least {lowest} and below 2**31, got {text}")
        return kind(text)

    return number


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def option(name: str, kind: Any, default: Any, meaning: str) -> None:
        parser.add_argument(
            name, type=kind, default=default, help=meaning + (f" ({default})" if default is not None else "")
        )

    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="UTF-8, or UTF-16 with a byte order mark")
    option("--model", str, "distilbert/distilgpt2", "a GPT-2 model's folder, or its name on the Hugging Face hub")
    option("--out", Path, None, "the folder for the checkpoint and the merged model (TEXT_FILE's name + -finetuned)")
    option("--epochs", at_least(1), 3, "passes over the text")
    option("--steps", at_least(1), 100, "the most steps to take, whatever --epochs says")
    option("--batch-size", at_least(1), 4, "pieces of text in a step")
    option("--length", at_least(2), 128, "tokens in a piece")
    option("--rank", at_least(1), 8, "the rank of the adapters")
    option("--learning-rate", at_least(0, float), 2e-3, "the highest rate")
    option("--seed", at_least(0), 0, "for the adapters, the order of the pieces, and sampling")
    option("--save-every", at_least(1), 10, "steps between checkpoints")
    option("--prompt", str, None, "the text to continue (the start of the held-back text)")
    option("--tokens", at_least(1), 60, "how many tokens to generate")
    option("--temperature", at_least(0, float), 0.8, "0 always takes the likeliest token")
    parser.add_argument("--restart", action="store_true", help="train from the start, replacing the checkpoint")
    args = parser.parse_args(argv)
    args.out = args.out or Path(f"{args.text_file.stem}-finetuned")
    return args


def split_text(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `length + 1` tokens to train on, and more from the end to hold back. A short text gets short rows."""
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(
            f"The text is too short: it has {len(tokens)} tokens, and at least {FEWEST_TOKENS} are needed."
        )
    held = min(len(tokens) // 10, max(MOST_HELD_BACK, length) + 1)
    length = min(length, held - 1)

    def rows(part: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(part, length + 1)[::length]

    return rows(tokens[:-held]), rows(tokens[-held:])


def choose_prompt(args: argparse.Namespace, tokenizer: Any, held_back: np.ndarray, positions: int) -> np.ndarray:
    text = (args.prompt or "").encode(errors="replace").decode()
    prompt = np.array(tokenizer.encode(text).ids if text else held_back[0, :8], np.int32)
    if len(prompt) + args.tokens > positions:
        raise InputError(
            f"A prompt of {len(prompt)} tokens and {args.tokens} more exceed the model's {positions} positions. "
            "Shorten --prompt or lower --tokens."
        )
    return prompt


def describe_run(args: argparse.Namespace, folder: Path, tokens: np.ndarray) -> dict[str, Any]:
    """Everything that the trained weights depend on. Files count by their contents, so they may be moved."""
    digests = []
    for name in files.FILES:
        with open(folder / name, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    options = {f"--{name.replace('_', '-')}": getattr(args, name) for name in TRAINING_OPTIONS}
    text = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
    return {"version": CHECKPOINT_VERSION, "text": text, "model": "-".join(digests), **options}


def can_resume(args: argparse.Namespace, folder: Path, run: dict[str, Any]) -> bool:
    """Whether the output folder has a checkpoint of this very run. Anything else of value there is an error."""
    path = args.out / CHECKPOINT
    if args.out.resolve() == folder.resolve() or (
        not path.exists() and any((args.out / x).exists() for x in files.FILES)
    ):
        raise InputError(f"{args.out} holds a model's files, which this run would overwrite. Choose another --out.")
    if args.restart or not path.exists():
        return False
    saved = json.loads(checkpoints.read_metadata(path).get("run", "{}"))
    changes = [
        f"another {name}" if name in ("text", "model") else f"{name} {saved.get(name)}, not {value}"
        for name, value in run.items()
        if saved.get(name) != value
    ]
    if changes:
        raise InputError(
            f"{path} was trained with {'; '.join(changes)}. Repeat that run's command, choose another --out, "
            "or pass --restart to replace it."
        )
    return True


def loss_of(params: Any, rows: jax.Array, config: model.Config, linear: model.Linear = model.float_linear) -> jax.Array:
    return losses.cross_entropy(rows[:, 1:], model.logits(params, rows[:, :-1], config, linear))


@functools.partial(jax.jit, static_argnames=("config", "linear"))
def mean_loss(params: Any, rows: jax.Array, config: model.Config, linear: model.Linear = model.float_linear) -> Any:
    return jax.lax.map(lambda row: loss_of(params, row[None], config, linear), rows).mean()


def with_adapters(params: Any, adapters: dict[str, Any]) -> Any:
    """The parameters, with a `LoraWeight` in place of each that has an adapter."""

    def adapted(name: str, weight: jax.Array) -> Any:
        if name not in adapters:
            return weight
        return lora.LoraWeight(weight, **adapters[name], alpha=2.0 * len(adapters[name]["a"]))

    return utils.named_tree_map(adapted, params)


def new_adapters(params: Any, rank: int, seed: int) -> dict[str, Any]:
    """Only these are trained and checkpointed, so the model's own weights are never copied."""
    keys = utils.GenerateRNG(seed)
    return {
        name: {"a": jax.random.normal(next(keys), (rank, w.shape[1])) / 100, "b": jax.numpy.zeros((len(w), rank))}
        for name, w in utils.flatten_tree(params).items()
        if w.ndim == 2 and name.split("/")[-2] in ADAPTED
    }


def train(args: argparse.Namespace, params: Any, config: model.Config, rows: np.ndarray, run: Any, resume: bool) -> Any:
    """The adapters after the last step."""
    batch_size = min(args.batch_size, len(rows))
    loader, steps = data.get_dataloader(rows, batch_size, args.epochs, max_length=rows.shape[1], seed=args.seed)
    steps = min(steps, args.steps)
    tx, _ = optimizers.get_adamw_with_warm_up_cosine_scheduler(steps, args.learning_rate, warmup_steps=steps // 10)

    @jax.jit
    def update(state: Any, params: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        def loss(adapters: Any) -> jax.Array:
            return implicit.use_implicit_args(lambda p: loss_of(p, batch, config))(with_adapters(params, adapters))

        value, grads = jax.value_and_grad(loss)(state["adapters"])
        updates, optimizer = tx.update(grads, state["optimizer"], state["adapters"])
        return {"adapters": optimizers.apply_updates(state["adapters"], updates), "optimizer": optimizer}, value

    adapters = new_adapters(params, args.rank, args.seed)
    state = {"adapters": adapters, "optimizer": tx.init(adapters)}
    if resume:
        state = checkpoints.load(args.out / CHECKPOINT, state)
    done = int(state["optimizer"].count)
    if resume:
        print(f"resuming after step {done} of {steps}")
    with tqdm(range(done, steps), "training", steps, initial=done, unit="step") as progress:
        for step in progress:
            state, loss = update(state, params, loader.batch(step))
            if not math.isfinite(loss):
                raise InputError(
                    f"The loss became {loss} at step {step + 1}. Pass a lower --learning-rate and --restart."
                )
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if (step + 1) % args.save_every == 0 or step + 1 == steps:
                checkpoints.save(args.out / CHECKPOINT, state, metadata={"run": json.dumps(run)})
    return state["adapters"]


def finetune(args: argparse.Namespace) -> None:
    text = files.read_text(args.text_file)
    folder = files.find_model(args.model)
    tokenizer, (params, config) = files.load_tokenizer(folder), files.load_model(folder)
    tokens, positions = np.array(tokenizer.encode(text).ids, np.int32), len(params["wpe"]["weight"])
    rows, held_back = split_text(tokens, min(args.length, positions))
    prompt = choose_prompt(args, tokenizer, held_back, positions)
    if max(tokens.max(), prompt.max()) >= len(params["wte"]["weight"]):
        raise InputError(f"The tokenizer in {folder} has more tokens than its model.")
    run = describe_run(args, folder, tokens)
    resume = can_resume(args, folder, run)
    args.out.mkdir(parents=True, exist_ok=True)

    print(f"{len(tokens)} tokens: {len(rows)} pieces to train on, and {len(held_back)} held back")
    before = float(mean_loss(params, held_back, config))
    print(f"held-back loss before: {before:.4f}")
    params = lora.merge_parameters(with_adapters(params, train(args, params, config, rows, run, resume)))
    after = float(mean_loss(params, held_back, config))
    print(
        f"held-back loss after: {after:.4f}"
        + ("" if after < before else " (no better: try fewer --epochs, or more text)")
    )
    files.save_model(args.out, params, folder)
    print(f"merged model saved in {args.out}")

    params = int8.quantize(params, rows[:: max(len(rows) // 4, 1)][:4, :-1], config)
    rounded = float(mean_loss(params, held_back, config, int8.linear))
    print(f"perplexity: float32 {np.exp(after):.2f}, int8 {np.exp(rounded):.2f} ({np.expm1(rounded - after):+.2%})")
    start, key = time.perf_counter(), jax.random.key(args.seed)
    more = model.generate(params, prompt[None], key, config, args.tokens, args.temperature, linear=int8.linear).tolist()
    print(f"{args.tokens} tokens from the int8 model, compiled and generated in {time.perf_counter() - start:.1f} s:\n")
    print(tokenizer.decode(prompt.tolist() + more[0]))


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        finetune(args)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except checkpoints.CheckpointError as error:
        sys.exit(f"error: {error} Pass --restart to replace it.")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to carry on from the last checkpoint.")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)
    main()
