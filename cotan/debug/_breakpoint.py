"""`debug.breakpoint`: a prompt inside a running program, with the local variables that were there while tracing."""

import cmd
import linecache
import pprint
import sys
from types import FrameType
from typing import Any, NamedTuple

from cotan._core.source import is_user_file
from cotan._core.trace import Tracer
from cotan._core.tree import PyTreeDef, tree_flatten
from cotan.lax._callbacks import debug_callback


class _Frame(NamedTuple):
    file: str
    line: int
    function: str
    globals: dict[str, Any]
    locals: dict[str, Any]


class _Prompt(cmd.Cmd):
    prompt = "(cdb) "

    def __init__(self, frames: list[_Frame], stdin: Any = None, stdout: Any = None) -> None:
        super().__init__(stdin=stdin, stdout=stdout)
        self.use_rawinput, self.frames, self.depth = stdin is None, frames, 0

    def _show(self, source: str, render: Any) -> None:
        frame = self.frames[self.depth]
        try:
            text = render(eval(source, frame.globals | frame.locals))
        except Exception as error:
            text = f"*** {type(error).__name__}: {error}"
        print(text, file=self.stdout)

    def do_p(self, source: str) -> None:
        """p EXPRESSION: print a value. The `p` may be left out."""
        self._show(source, repr)

    def do_pp(self, source: str) -> None:
        """pp EXPRESSION: print a value over several lines."""
        self._show(source, pprint.pformat)

    def do_list(self, _: str) -> None:
        """Show the source around this frame's line."""
        frame = self.frames[self.depth]
        print(f"> {frame.file}({frame.line})", file=self.stdout)
        for line in range(max(frame.line - 3, 1), frame.line + 4):
            text = linecache.getline(frame.file, line).rstrip()
            print(f"{'->' if line == frame.line else '  '}  {text}", file=self.stdout)

    def do_up(self, _: str) -> None:
        """Go to the caller's frame."""
        self.depth = min(self.depth + 1, len(self.frames) - 1)
        self.do_list("")

    def do_down(self, _: str) -> None:
        """Go back towards the breakpoint."""
        self.depth = max(self.depth - 1, 0)
        self.do_list("")

    def do_where(self, _: str) -> None:
        """Show the frames, outermost first."""
        for frame in reversed(self.frames):
            print(f'  File "{frame.file}", line {frame.line}, in {frame.function}', file=self.stdout)

    def do_continue(self, _: str) -> bool:
        """Go on with the program."""
        return True

    def do_quit(self, _: str) -> None:
        """End the process."""
        sys.exit(0)

    def default(self, line: str) -> None:
        self.do_p(line)

    do_l, do_u, do_d, do_q = do_list, do_up, do_down, do_quit
    do_w = do_bt = do_where
    do_c = do_cont = do_EOF = do_continue


def _live(x: Any) -> bool:
    return isinstance(x, Tracer) and not x._trace.main.ended


def _traced_parts(value: Any) -> tuple[list[Any], PyTreeDef] | None:
    try:
        leaves, tree = tree_flatten(value)
    except (ValueError, TypeError, RecursionError):  # a local variable can be anything
        return None
    return (leaves, tree) if any(map(_live, leaves)) else None


def breakpoint(
    *,
    backend: str | None = None,
    filter_frames: bool = True,
    num_frames: int | None = None,
    ordered: bool = False,
    token: Any = None,
    **kwargs: Any,
) -> Any:
    """Stop at a prompt when the program gets here, and return `token`. Type `help` there for the commands.

    `num_frames` limits how many callers can be inspected, and `filter_frames` hides those of libraries. `stdin` and
    `stdout` replace the terminal.
    """
    if backend not in (None, "cli"):
        raise ValueError(f"Unknown debugger backend {backend!r}: only 'cli' is available.")
    frames: list[_Frame] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(frames) != num_frames:
        code = frame.f_code
        if not filter_frames or not frames or is_user_file(code.co_filename):
            frames.append(_Frame(code.co_filename, frame.f_lineno, code.co_name, frame.f_globals, dict(frame.f_locals)))
        frame = frame.f_back
    found = [(frame.locals, name, _traced_parts(value)) for frame in frames for name, value in frame.locals.items()]
    traced = [(scope, name, *parts) for scope, name, parts in found if parts is not None]

    def debugger(*values: Any) -> None:
        given = iter(values)
        for scope, name, leaves, tree in traced:
            scope[name] = tree.unflatten([next(given) if id(x) in passed else x for x in leaves])
        _Prompt(frames, **kwargs).cmdloop("Entering the Cotan debugger. Type c to continue, or help.")

    tracers = [x for _, _, leaves, _ in traced for x in leaves if _live(x)]
    passed = set(map(id, tracers))
    debug_callback(debugger, *tracers, ordered=ordered)
    return token
