"""Model folders in Hugging Face's layout, and text files as people save them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import tokenizers

import cotan as jax
from cotan.toolkit import checkpoints, utils
from gpt2.model import Config

CONFIG, TOKENIZER, WEIGHTS = FILES = "config.json", "tokenizer.json", "model.safetensors"
# The settings that `model.py` takes for granted.
_ASSUMED = {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class InputError(Exception):
    """Something that the user gave cannot be used. The message says why, and what to do."""


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or of a UTF-16 or UTF-32 one with a byte order mark. Its lines end in `\\n`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give one text file; `cat` can join several.")
    data = path.read_bytes()
    if data.startswith((b"%PDF-", b"{\\rtf", b"PK\3\4")):
        raise InputError(f"{path} is a PDF, RTF, Word or zip file, not plain text. Export it as UTF-8 text.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if "\0" in data.decode(encoding, "replace"):
        raise InputError(f"{path} has zero bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = "it may be Latin-1 or Windows-1252" if encoding == "utf-8" else "it may be cut short"
        raise InputError(f"{path} is not valid {encoding.upper()} at line {line}; {cause}. Save it as UTF-8.") from None
    text = re.sub("\r\n?", "\n", text.replace("\ufeff", ""))  # joined files have marks in the middle too
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def find_model(name: str) -> Path:
    """The folder `name`, or else the download of the hub's model of that name."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
        except Exception as error:  # the client's errors have no common base
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} is not a folder, and the Hugging Face hub did not give it: {cause}") from None
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise InputError(f"{name} has no {' or '.join(missing)}. It must be a GPT-2 model with {', '.join(FILES)}.")
    return folder


def load_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`."""
    try:
        # A tokenizer that was saved after training often keeps that run's settings, which would cut the text short.
        description = json.loads((folder / TOKENIZER).read_bytes()) | {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # before version 1, that is the class it raises
        raise InputError(f"{folder / TOKENIZER} is damaged: {error}") from None
    # Version 1 has a step of compiling, but Transformers holds many environments at an older one.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _shapes(settings: dict[str, Any]) -> Any:
    """The parameters that a configuration calls for, as the file lays them out."""
    width = settings["n_embd"]
    inner = settings.get("n_inner") or 4 * width

    def layer(*shape: int) -> dict[str, Any]:
        return {"weight": jax.ShapeDtypeStruct(shape, "float32"), "bias": jax.ShapeDtypeStruct(shape[-1:], "float32")}

    block = {
        "ln_1": layer(width),
        "attn": {"c_attn": layer(width, 3 * width), "c_proj": layer(width, width)},
        "ln_2": layer(width),
        "mlp": {"c_fc": layer(width, inner), "c_proj": layer(inner, width)},
    }
    tables = {"wte": settings["vocab_size"], "wpe": settings["n_positions"]}
    if not settings.get("tie_word_embeddings", True):
        tables["lm_head"] = settings["vocab_size"]
    embeddings = {name: {"weight": layer(rows, width)["weight"]} for name, rows in tables.items()}
    return {"h": [block] * settings["n_layer"], "ln_f": layer(width), **embeddings}


def _turned(name: str, x: np.ndarray) -> np.ndarray:
    """The file has the blocks' matrices as `(in, out)`, and the model as `(out, in)`."""
    return x.T if name.startswith("h.") else x


def load_model(folder: Path) -> tuple[Any, Config]:
    """The parameters in float32, and the configuration."""
    try:
        settings = json.loads((folder / CONFIG).read_bytes())
        if settings["model_type"] != "gpt2" or any(settings.get(key, x) != x for key, x in _ASSUMED.items()):
            raise InputError(f"{folder} holds a {settings['model_type']} model that is not a plain GPT-2.")
        shapes, config = _shapes(settings), Config(settings["n_head"], settings.get("layer_norm_epsilon", 1e-5))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / CONFIG} is not a GPT-2 configuration: {error!r}") from None
    np.dtype(jax.numpy.bfloat16)  # NumPy must know this dtype before a file can use it

    def read(name: str, wanted: Any) -> jax.Array:
        x = file.get_tensor(stored[name]) if name in stored else None
        if x is None or x.shape != wanted.shape:
            raise InputError(f"{folder / WEIGHTS} has no {name} of shape {wanted.shape}, which {CONFIG} calls for.")
        return jax.device_put(_turned(name, x).astype(np.float32, copy=False))

    try:
        with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
            stored = {name.removeprefix("transformer."): name for name in file.keys()}
            return utils.named_tree_map(read, shapes, sep="."), config
    except safetensors.SafetensorError as error:
        raise InputError(f"{folder / WEIGHTS} is damaged or only partly downloaded: {error}") from None


def save_model(folder: Path, params: Any, source: Path) -> None:
    """Write a model that `load_model` and Transformers can read, with the configuration and tokenizer of `source`."""
    for name in (CONFIG, TOKENIZER):
        partial = folder / f".{name}.partial"
        partial.write_bytes((source / name).read_bytes())
        partial.replace(folder / name)
    tensors = {
        name if name.startswith("lm_head") else f"transformer.{name}": _turned(name, np.asarray(x))
        for name, x in utils.flatten_tree(params, sep=".").items()
    }
    checkpoints.save(folder / WEIGHTS, tensors, metadata={"format": "pt"})
