"""`python -m cotan.compat`: run a script or a module as `python` would, with `import jax` meaning Cotan."""

import os
import runpy
import sys

from cotan.compat import install

USAGE = """usage: python -m cotan.compat script.py [args]
       python -m cotan.compat -m module [args]

Run a program with `import jax` meaning Cotan, in its child processes too."""


def main(args: list[str]) -> int:
    if args[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if args[:1] == ["-m"] and len(args) > 1:
        sys.argv[:] = args[1:]
        install()
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
        return 0
    if not args or args[0].startswith("-"):
        print(USAGE, file=sys.stderr)
        return 2
    if not os.path.exists(args[0]):
        print(f"cotan.compat: can't open file {args[0]!r}: no such file. To run a module, use -m.", file=sys.stderr)
        return 2
    sys.argv[:] = args
    if not sys.flags.safe_path:  # `python -m` put the working folder first, where a script expects its own
        sys.path[0] = os.path.dirname(os.path.realpath(args[0]))
    install()
    runpy.run_path(args[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
