"""The wheel is pure Python, and runs the demo away from the checkout and without JAX."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_runs_the_demo(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("cotan-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/cotan/py.typed").exists()
    assert "cotan = cotan._cli:main" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()

    source = "import sys; sys.modules['jax'] = None; import cotan._cli; print(cotan.__file__); cotan._cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", source, "demo", "--steps", "2"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "bigram" in done.stdout
