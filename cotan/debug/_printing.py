"""`debug.print` and `debug.log`."""

import functools
import logging
import string
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan._core.source import with_user_line
from cotan.lax._callbacks import debug_callback


class _FormatCheck(string.Formatter):
    """Matches a format's fields with its arguments while tracing, when the user's line is still known."""

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # An index or an attribute applies to the value, which does not exist yet.
        first = field_name.replace("[", ".").partition(".")[0]
        return None, super().get_field(first, args, kwargs)[1]

    def check_unused_args(self, used_args: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for kind, given in ("positional", range(len(args))), ("keyword", kwargs):
            if unused := [key for key in given if key not in used_args]:
                raise ValueError(
                    with_user_line(
                        f"Unused {kind} arguments to debug.print: {unused}. "
                        'Give each a field, as in "x = {}", and do not use an f-string.'
                    )
                )


def _check(fmt: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    # `string.Formatter` cannot number a field such as "{.shape}" by itself, although `str.format` can.
    if not any(field and field[0] in ".[" for _, field, _, _ in string.Formatter().parse(fmt)):
        _FormatCheck().vformat(fmt, args, kwargs)


def _emitter(write: Callable[[str], Any], doc: str) -> Callable[..., Any]:
    def emit(
        fmt: str | None = None,
        *args: Any,
        ordered: bool = False,
        partitioned: bool = False,
        skip_format_check: bool = False,
        **kwargs: Any,
    ) -> Any:
        if fmt is None:
            return functools.partial(
                emit, ordered=ordered, partitioned=partitioned, skip_format_check=skip_format_check
            )
        if not isinstance(fmt, str):
            raise TypeError(with_user_line(f'The format must be a string, such as "x = {{}}", but got {fmt!r:.200}.'))
        if not skip_format_check:
            _check(fmt, args, kwargs)

        def debug_print(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            write(fmt.format(*args, **kwargs))

        return debug_callback(debug_print, args, kwargs, ordered=ordered, partitioned=partitioned)

    emit.__doc__ = doc
    return emit


print = _emitter(
    lambda text: sys.stdout.write(text + "\n"),
    "Print `fmt.format(*args, **kwargs)` when the program runs, with the values that traced arguments then have.",
)
log = _emitter(logging.getLogger("cotan.debug").info, "Like `debug.print`, but log to `cotan.debug` at level INFO.")
