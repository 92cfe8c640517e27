import inspect
import re
import types

import numpy as np
import pytest

from cotan import _cli, demo

SMALL = {"layers": 2, "width": 32, "heads": 2, "context": 16, "batch": 8, "learning_rate": 1e-2}


def on_jax():
    module = types.ModuleType("demo_on_jax")
    exec(inspect.getsource(demo).replace("import cotan", "import jax"), vars(module))
    assert module.jax.__name__ == "jax" and module.jnp.__name__ == "jax.numpy"
    return module


def reported_losses(output):
    return tuple(map(float, re.search(r"Held-back loss: ([\d.]+) .* bigram model: (\d+\.\d+)", output).groups()))


def test_jax_gets_the_same_losses_and_sample():
    text = np.frombuffer(demo.python_manual(), np.uint8)
    losses, samples = [], []
    for module in (demo, on_jax()):
        config = module.Config(**SMALL)
        history = list(module.train(text, 20, config))
        losses.append([value for _, value in history])
        prompt = text[:16].astype(np.int32)
        samples.append(np.asarray(module.sample(history[-1][0], module.jax.random.key(1), prompt, 12, config)))
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < losses[0][0] - 1
    np.testing.assert_array_equal(*samples)


def test_a_small_model_beats_the_bigram_model(capsys):
    # The letter after a space depends on the word before it, which a bigram model cannot see.
    demo.run(b"one two three four five six seven eight nine ten " * 60, 120, demo.Config(**SMALL))
    output = capsys.readouterr()
    model, bigram = reported_losses(output.out)
    assert model < bigram / 2
    assert "tokens/s" in output.err and "120/120" in output.err
    assert output.out.count("six seven eight") > 3


@pytest.mark.slow
def test_the_default_run_beats_the_bigram_model(capsys):
    _cli.main(["demo"])
    model, bigram = reported_losses(capsys.readouterr().out)
    assert model < bigram - 0.5


def test_bigram_loss_of_a_text_with_known_odds():
    text = np.frombuffer(b"abac" * 5000, np.uint8)  # a is certain, and b or c is a coin toss
    assert demo.bigram_loss(text, text[None, :101]) == pytest.approx(np.log(2) / 2, abs=1e-3)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_text_is_the_same_however_it_was_saved(tmp_path, encoding, ending, capsys):
    (path := tmp_path / "notes.txt").write_bytes(("\ufeff" + f"Grüße, 世界!{ending}" * 100).encode(encoding))
    assert _cli._read_text(str(path)) == "Grüße, 世界!\n".encode() * 100
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_an_unknown_encoding_is_used_as_bytes_with_a_note(tmp_path, encoding, capsys):
    (path := tmp_path / "notes.txt").write_bytes(data := ("Grüße\r\n" * 200).encode(encoding))
    assert _cli._read_text(str(path)) == data
    assert "save it as UTF-8" in capsys.readouterr().err


def test_the_shortest_file_of_any_bytes_trains(tmp_path, capsys):
    path = tmp_path / "notes.txt"
    path.write_bytes(("Grüße, 世界!\r\n\x1b[2J" * 100).encode("utf-16-le")[: demo.SHORTEST_TEXT])
    _cli.main(["demo", str(path), "--steps", "2"])
    output = capsys.readouterr().out
    assert "900 bytes for 2 steps" in output and np.isfinite(reported_losses(output)).all()
    assert "\x1b" not in output and "\0" not in output


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "is empty"), (b"x" * 999, "too short: 999"), ("/", "directory")],
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "my\ntext"
    if content == "/":
        path.mkdir()
    elif content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        _cli.main(["demo", str(path)])
    assert cause in stop.value.code and "\n" not in stop.value.code


def test_only_the_start_of_a_huge_file_is_read(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_cli, "LONGEST_TEXT", 1 << 20)
    (tmp_path / "huge").write_bytes(bytes(3 << 20))
    assert len(_cli._read_text(str(tmp_path / "huge"))) == 1 << 20
    assert "first 1 MiB" in capsys.readouterr().out


@pytest.mark.parametrize("steps", ["0", "-3", "1.5", "many", "9" * 30])
def test_a_bad_step_count_is_refused(steps, capsys):
    with pytest.raises(SystemExit):
        _cli.main(["demo", f"--steps={steps}"])
    assert "whole number from 1" in capsys.readouterr().err
