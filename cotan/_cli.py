"""The `cotan` command."""

import argparse
import codecs
import io
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cotan
from cotan import demo
from cotan._core.files import write_file
from cotan._core.source import without_user_line

LONGEST_TEXT = 1 << 24  # bytes that the demo reads, which is more than it gets through in ten minutes
MOST_STEPS = 10**8
# UTF-32's little-endian byte order mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


def _step_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_STEPS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MOST_STEPS:,}, not {text!r}")
    return int(text)


def _as_utf8(data: bytes, path: str) -> bytes:
    """The same bytes however an editor saved the text. What is not Unicode text is left as it is."""
    encoding = next((name for name in _MARKED_ENCODINGS if data.startswith("\ufeff".encode(name))), "utf-8")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data)  # which allows a cut inside the last letter
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        note = f"{path!r} is not {encoding.upper()} text, so its raw bytes are used. If it is text, save it as UTF-8."
        print(f"cotan demo: {note}", file=sys.stderr)
        return data
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()


def _read_text(path: str) -> bytes:
    way_out = "Name a longer text file, or none to use Python's manual."
    try:
        with open(path, "rb") as file:
            data = file.read(LONGEST_TEXT + 1)
    except OSError as error:
        sys.exit(
            f"cotan demo: cannot read {path!r}: {error.strerror}. Name a text file, or none to use Python's manual."
        )
    if len(data) > LONGEST_TEXT:
        print(f"Using the first {LONGEST_TEXT >> 20} MiB of {path!r}.")
    data = _as_utf8(data[:LONGEST_TEXT], path)
    if not data:
        sys.exit(f"cotan demo: {path!r} is empty. {way_out}")
    if len(data) < demo.SHORTEST_TEXT:
        sys.exit(f"cotan demo: {path!r} is too short: {len(data)} bytes, of {demo.SHORTEST_TEXT} needed. {way_out}")
    return data


def _demo(options: argparse.Namespace) -> None:
    demo.run(demo.python_manual() if options.file is None else _read_text(options.file), options.steps)


def _build(options: argparse.Namespace) -> None:
    settings = {name: getattr(options, name) for name in ("name", "cpu", "threads", "linker")}
    with warnings.catch_warnings(record=True) as notes:
        files = cotan.program.build(options.file, options.output, **settings)
    print(*filter(None, files), sep="\n")
    for note in notes:
        print(f"cotan build: {note.message}", file=sys.stderr)


def _picture(graph: str, form: str) -> bytes:
    if form in ("dot", "gv"):
        return graph.encode()
    if shutil.which("dot") is None:
        raise RuntimeError("drawing needs Graphviz's `dot`. Install Graphviz, or write a .dot file instead.")
    done = subprocess.run(["dot", f"-T{form}"], input=graph.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"Graphviz could not draw it: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _show(options: argparse.Namespace) -> None:
    program = cotan.program
    if options.output:
        if os.path.realpath(options.output) == os.path.realpath(options.file):
            raise ValueError("the picture would replace the program. Give -o another name, such as model.svg.")
        form = Path(options.output).suffix[1:].lower() or "dot"
        write_file(options.output, _picture(program.to_dot(options.file), form))
    elif options.dot:
        print(program.to_dot(options.file), end="")
    else:
        print(program.show(options.file, options.backend, program.CompileOptions(options.cpu)))


def _explained(error: Exception, file: str) -> str:
    if getattr(error, "kind", None) in ("BadMagic", "InvalidArtifact", "InvalidReference", "UnknownTag"):
        return f"{file}: {without_user_line(error)} Copy it again as a binary file, or store the program again."
    if not isinstance(error, OSError):
        return f"{file}: {without_user_line(error)}"  # the line that ran the command is no help
    if not (os.path.isfile(file) and os.access(file, os.R_OK)) and Path(error.filename or "") == Path(file):
        return f"cannot read {file!r}: {error.strerror}. Name a file that cotan.program.dumps or cotan.export wrote."
    cause = "A file has that name" if isinstance(error, FileExistsError) else error.strerror
    place = "the output" if error.filename is None else repr(os.fspath(error.filename))
    return f"cannot write {place}: {cause}. Give -o a place that can be written to."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cotan", description="JAX's programming model on its own compiler.")
    parser.add_argument("--version", action="version", version=f"cotan {cotan.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, run: Callable[..., None], about: str, epilog: str | None = None) -> Callable[..., Any]:
        command = commands.add_parser(name, help=about, description=about, epilog=epilog)
        command.set_defaults(run=run)
        return command.add_argument

    about = "Train a small GPT on the bytes of a text, then sample from it."
    option = add("demo", _demo, about, f"The code is in {demo.__file__}.")
    option("file", metavar="FILE", nargs="?", help="UTF-8, or UTF-16 with a byte order mark (default: Python's manual)")
    option("--steps", metavar="N", type=_step_count, default=demo.STEPS, help="training steps (default: %(default)s)")

    build = add("build", _build, "Write a stored program as an object file, a shared library and a C header.")
    show = add("show", _show, "Print a stored program's signature, operations and kernels, or draw it.")
    for option in build, show:
        option("file", metavar="FILE", help="what cotan.program.dumps or cotan.export wrote")
        option("--cpu", default="host", help="the processor, such as x86-64-v3 or neoverse-n1 (default: this one)")
    build("-o", "--output", metavar="DIR", default=".", help="where to write the files (default: here)")
    build("--name", help="the stem of the files and of the C names (default: that of FILE)")
    build("--threads", metavar="N", type=int, help="the most that a call uses by default (default: this machine's)")
    build("--linker", metavar="COMMAND", help="a C compiler to link with (default: $CC, cc, or ARCH-linux-gnu-gcc)")
    show("--backend", choices=("cpu", "cuda"), default="cpu", help="whose kernels to list (default: %(default)s)")
    show("--dot", action="store_true", help="print a Graphviz graph instead")
    show("-o", "--output", metavar="PICTURE", help="write that graph to a file, such as model.svg or model.dot")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample may hold letters that the terminal's encoding lacks.
    try:
        options.run(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # whoever reads, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        if options.run is _demo:
            raise
        sys.exit(f"cotan {options.command}: {_explained(error, options.file)}")
