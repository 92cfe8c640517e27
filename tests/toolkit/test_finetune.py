"""`examples/finetune.py` on a tiny GPT-2 with random weights. `real_model.py` has the checks on the real one."""

import codecs
import gzip
import importlib
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from aliased import ROOT
from scipy.special import softmax

import cotan

EXAMPLES = ROOT / "examples"
SETTINGS = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 48, "vocab_size": 256}
OPTIONS = "--steps 12 --length 16 --tokens 5 --save-every 3 --learning-rate 0.02".split()
TEXT = "".join(f"Line {n}: the café is naïve, “€{n % 7}”.\n" for n in range(60))
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 9), np.int32)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def finetune():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module("finetune")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0)
    block = {"ln_1": (32,), "ln_2": (32,), "attn.c_attn": (32, 96), "attn.c_proj": (32, 32)}
    block |= {"mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    layers = {f"h.{n}.{name}": shape for n in range(2) for name, shape in block.items()} | {"ln_f": (32,)}
    shapes = {f"{name}.weight": shape for name, shape in (layers | {"wte": (256, 32), "wpe": (48, 32)}).items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()} | {"h.0.attn.bias": (1, 1, 48, 48)}
    weights = {name: np.float32(rng.normal("ln_" in name and "weight" in name, 0.2, x)) for name, x in shapes.items()}
    safetensors.numpy.save_file(weights, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    # GPT-2's tokenizers spell each byte as a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): n for n, code in enumerate(printable)}, []))
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    description = json.loads(tokenizer.to_str()) | {"pre_tokenizer": level, "decoder": level}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def arguments(folder, tiny, *more):
    if not (folder / "text.txt").exists():
        (folder / "text.txt").write_text(TEXT, "utf-8")
    return [*map(str, [folder / "text.txt", "--model", tiny, "--out", folder / "out", *OPTIONS, *more])]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A run that nothing interrupted: its folder, and what it printed."""
    folder = tmp_path_factory.mktemp("finished")
    done = subprocess.run([sys.executable, EXAMPLES / "finetune.py", *arguments(folder, tiny)], capture_output=True)
    assert done.returncode == 0 and b"12/12" in done.stderr and b"Warning" not in done.stderr, done.stderr
    return folder, done.stdout.decode()


def reference_logits(folder, tokens):
    w = {
        name.removeprefix("transformer."): np.float64(x)
        for name, x in safetensors.numpy.load_file(folder / WEIGHTS).items()
    }

    def norm(name, x):
        return (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x, future = (
        w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)],
        np.triu(np.full((len(tokens),) * 2, -np.inf), 1),
    )
    for h in ("h.0", "h.1"):
        parts = np.split(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 12, -1)
        heads = [softmax(q @ k.T / 8**0.5 + future, -1) @ v for q, k, v in zip(parts[:4], parts[4:8], parts[8:])]
        x = x + dense(f"{h}.attn.c_proj", np.hstack(heads))
        u = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + dense(f"{h}.mlp.c_proj", u * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))) / 2)
    return norm("ln_f", x) @ w["wte.weight"].T


def test_logits_and_cached_generation_match_numpy(finetune, tiny):
    (params, config), key = finetune.files.load_model(tiny), cotan.random.key(0)
    expected = [reference_logits(tiny, row) for row in TOKENS]
    np.testing.assert_allclose(finetune.model.logits(params, TOKENS, config), expected, atol=1e-4)
    for options, allowed in (({}, 1), ({"temperature": 5.0, "top_k": 3}, 3)):
        rows = np.hstack([TOKENS, finetune.model.generate(params, TOKENS, key, config, 12, **options)])
        ranks = {int((s > s[t]).sum()) for row in rows for s, t in zip(reference_logits(tiny, row)[8:], row[9:])}
        assert ranks == set(range(allowed))


def test_a_run_lowers_the_held_back_loss_and_int8_keeps_it(finetune, finished):
    folder, printed = finished
    before, after = map(float, re.findall(r"held-back loss \w+: (\S+)", printed))
    exact, rounded = map(float, re.search(r"float32 (\S+), int8 (\S+)", printed).groups())
    assert after < before - 1 and abs(rounded / exact - 1) < 0.03
    tokens = np.array(finetune.files.load_tokenizer(folder / "out").encode(TEXT).ids)
    rows, held_back = finetune.split_text(tokens, 16)
    assert len(tokens) == len(TEXT.encode()) and rows[:, 1:].size + held_back[:, 1:].size < len(tokens)
    merged = [softmax(reference_logits(folder / "out", row[:-1]), -1)[range(16), row[1:]] for row in held_back]
    assert abs(-np.log(merged).mean() - after) < 1e-3


# A save syncs the new file, moves it into place, and syncs the folder. The last save is the merged model's.
@pytest.mark.parametrize(
    ("function", "call"), [("fsync", 5), ("fsync", 9), pytest.param("replace", 1, marks=pytest.mark.slow)]
)
def test_a_run_killed_while_saving_resumes_to_the_same_bits(finetune, tiny, finished, tmp_path, function, call):
    source = f"""
import itertools, os, sys
sys.path.insert(0, {str(EXAMPLES)!r})
import finetune
finetune.jax.config.update('jax_enable_compilation_cache', False)  # which saves files too
real, calls = os.{function}, itertools.count(1)
os.{function} = lambda *args: os.kill(os.getpid(), 9) if next(calls) == {call} else real(*args)
finetune.main({arguments(tmp_path, tiny)!r})
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True)
    assert done.returncode == -signal.SIGKILL and not (tmp_path / "out" / WEIGHTS).exists()
    finetune.main(arguments(tmp_path, tiny, "--save-every", 5))
    assert {x.name: x.read_bytes() for x in (tmp_path / "out").iterdir()} == {
        x.name: x.read_bytes() for x in (finished[0] / "out").iterdir()
    }


@pytest.mark.slow
def test_a_run_killed_again_and_again_at_random_ends_with_the_same_bits(finetune, tiny, tmp_path):
    more, rng, kills = ["--steps", 400, "--epochs", 100, "--save-every", 1], random.Random(0), 0
    finetune.main(arguments(tmp_path, tiny, *more, "--out", tmp_path / "whole"))
    for _ in range(8):
        command = [sys.executable, EXAMPLES / "finetune.py", *arguments(tmp_path, tiny, *more)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            while (shown := process.stderr.read1()) and b"loss=" not in shown:
                pass
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        kills += process.returncode == -signal.SIGKILL
    finetune.main(arguments(tmp_path, tiny, *more))
    assert kills and (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


def test_resuming_with_another_text_model_or_setting_is_refused(finetune, tiny, finished, tmp_path, capsys):
    shutil.copytree(finished[0] / "out", tmp_path / "out")
    for more, message in [
        (["--rank", 4, "--seed", 1], "--rank 8, not 4; --seed 0, not 1"),
        (["--model", finished[0] / "out"], "another model"),
        (["--model", tmp_path / "out", "--restart"], "would overwrite"),
        (["--out", tiny], "would overwrite"),
        (["--tokens", 41], "exceed the model's 48 positions"),
    ]:
        with pytest.raises(SystemExit, match=message):
            finetune.main(arguments(tmp_path, tiny, *more))
    (tmp_path / "text.txt").write_text(TEXT.replace("Line 7", "Line 8"), "utf-8")
    with pytest.raises(SystemExit, match="another text.*--restart"):
        finetune.main(arguments(tmp_path, tiny))
    checkpoint = tmp_path / "out/checkpoint.safetensors"
    assert checkpoint.read_bytes() == (finished[0] / "out/checkpoint.safetensors").read_bytes()

    (tmp_path / "text.txt").write_text(TEXT, "utf-16", newline="\r\n")  # the same text, saved again
    checkpoint.write_bytes(checkpoint.read_bytes()[:-10])
    with pytest.raises(SystemExit, match="truncated in leaf.*--restart"):
        finetune.main(arguments(tmp_path, tiny))
    finetune.main(arguments(tmp_path, tiny, "--restart", "--prompt", "café"))
    assert checkpoint.read_bytes() == (finished[0] / "out/checkpoint.safetensors").read_bytes()
    assert "\n\ncafé" in capsys.readouterr().out


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_as_editors_save_it(finetune, tmp_path, encoding, newline):
    for mark in ["\ufeff", ""][: 1 + (encoding == "utf-8")]:
        (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
        assert finetune.files.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\n" + TEXT.encode("cp1252"), "not valid UTF-8 at line 2; it may be Latin-1"),
        (TEXT.encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16 at line 60"),
        (gzip.compress(TEXT.encode(), mtime=0), "binary"),
        (b"{\\rtf1\\ansi text}", "RTF"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"Hello.", "too short: it has 6 tokens"),
        ("folder", "is a folder"),
        (None, "No such file"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_text_that_cannot_be_used(finetune, tiny, tmp_path, content, message):
    path = tmp_path / "given"
    if content is not None:
        path.mkdir() if content == "folder" else path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main([str(path), *arguments(tmp_path, tiny)[1:]])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (WEIGHTS, None, "has no model.safetensors"),
        (WEIGHTS, "version 1", "damaged"),
        ("tokenizer.json", "{", "damaged"),
        ("config.json", "[]", "not a GPT-2 configuration"),
        ("config.json", json.dumps(SETTINGS | {"model_type": "bert"}), "bert model"),
        ("config.json", json.dumps(SETTINGS | {"n_layer": 3}), r"no h\.2\."),
    ],
)
def test_models_that_cannot_be_used(finetune, tiny, tmp_path, name, content, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main(arguments(tmp_path, folder))


def test_a_tokenizer_that_was_saved_with_truncation_reads_the_whole_text(finetune, tiny, tmp_path):
    truncation = {"direction": "Right", "max_length": 128, "strategy": "LongestFirst", "stride": 0}
    description = json.loads((tiny / "tokenizer.json").read_text()) | {"truncation": truncation}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert len(finetune.files.load_tokenizer(tmp_path).encode(TEXT).ids) == len(TEXT.encode())
