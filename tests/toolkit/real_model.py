"""`examples/finetune.py` on DistilGPT2, against Transformers. `make test-model` runs this; it downloads 350 MB.

`TORCH_PYTHON` names the Python that has `torch` and `transformers`, if it is not this one.
"""

import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
from aliased import ROOT

sys.path.insert(0, str(ROOT / "examples"))
from gpt2 import files, model

TEXT = "\n".join(topics[name] for name in ("execmodel", "naming", "objects", "exceptions", "compound"))
ORACLE = """
import sys, numpy, torch, transformers
network = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1]).eval()
with torch.no_grad():
    numpy.save(sys.argv[2], network(torch.from_numpy(numpy.load(sys.argv[2])).long()).logits.numpy())
"""


def check_logits(folder, scratch):
    tokens = np.array(files.load_tokenizer(folder).encode(TEXT).ids[:256], np.int32).reshape(2, 128)
    np.save(scratch, tokens)
    subprocess.run([os.environ.get("TORCH_PYTHON", sys.executable), "-Ec", ORACLE, folder, scratch], check=True)
    params, config = files.load_model(folder)
    difference = np.abs(model.logits(params, tokens, config) - np.load(scratch)).max()
    print(f"logits differ by at most {difference:.1e}")
    assert difference < 1e-3


def test_the_logits_match_transformers(tmp_path):
    check_logits(files.find_model("distilbert/distilgpt2"), tmp_path / "oracle.npy")


def test_fine_tuning_helps_int8_keeps_the_perplexity_and_transformers_reads_the_result(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    command = [sys.executable, ROOT / "examples/finetune.py", "text.txt", "--steps", "20"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    before, after = map(float, re.findall(r"held-back loss \w+: (\S+)", printed))
    exact, rounded = map(float, re.search(r"float32 (\S+), int8 (\S+)", printed).groups())
    assert after < before - 0.1 and abs(rounded / exact - 1) < 0.03
    check_logits(tmp_path / "text-finetuned", tmp_path / "oracle.npy")
