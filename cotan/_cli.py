"""The `cotan` command."""

import argparse
import io
import sys
from collections.abc import Sequence

import cotan
from cotan import demo

LONGEST_TEXT = 1 << 24  # bytes that the demo reads, which is more than it gets through in ten minutes
MOST_STEPS = 10**8


def _step_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_STEPS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MOST_STEPS:,}, not {text!r}")
    return int(text)


def _read_text(path: str) -> bytes:
    way_out = "Name a longer text file, or none to use Python's manual."
    try:
        with open(path, "rb") as file:
            data = file.read(LONGEST_TEXT + 1)
    except OSError as error:
        sys.exit(
            f"cotan demo: cannot read {path!r}: {error.strerror}. Name a text file, or none to use Python's manual."
        )
    if not data:
        sys.exit(f"cotan demo: {path!r} is empty. {way_out}")
    if len(data) < demo.SHORTEST_TEXT:
        sys.exit(f"cotan demo: {path!r} is too short: {len(data)} bytes, of {demo.SHORTEST_TEXT} needed. {way_out}")
    if len(data) > LONGEST_TEXT:
        print(f"Using the first {LONGEST_TEXT >> 20} MiB of {path!r}.")
    return data[:LONGEST_TEXT]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cotan", description="JAX's programming model on its own compiler.")
    parser.add_argument("--version", action="version", version=f"cotan {cotan.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Train a small GPT on the bytes of a text, then sample from it."
    command = commands.add_parser("demo", help=about, description=about, epilog=f"The code is in {demo.__file__}.")
    command.add_argument("file", metavar="FILE", nargs="?", help="the text (default: Python's own help topics)")
    command.add_argument(
        "--steps", metavar="N", type=_step_count, default=demo.STEPS, help="training steps (default: %(default)s)"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample may hold letters that the terminal's encoding lacks.
    try:
        demo.run(demo.python_manual() if options.file is None else _read_text(options.file), options.steps)
    except KeyboardInterrupt:
        sys.exit(130)
