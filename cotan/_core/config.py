"""Options, under JAX's names. Each has a global value that a context manager can override for one thread."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any


class _Settings(threading.local):
    """Global values are class attributes and a thread's overrides are instance attributes, so a read is one lookup."""

    key: tuple[Any, ...] = ()  # the options that change what a function traces or compiles to

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


settings = _Settings()
registry: dict[str, "Option"] = {}
_lock = threading.RLock()
_overriding: dict[int, dict[str, Any]] = {}  # the overrides of each thread that has any
_keys: dict[tuple[Any, ...], tuple[Any, ...]] = {}
_UNSET: Any = object()


def _key_for(overrides: dict[str, Any]) -> tuple[Any, ...]:
    key = tuple(overrides.get(name, getattr(_Settings, name)) for name, option in registry.items() if option.traced)
    return _keys.setdefault(key, key)  # interned, so that a jitted call can compare by identity


def traced_names() -> list[str]:
    """The names of the options in `settings.key`."""
    return [name for name, option in registry.items() if option.traced]


def _refresh_keys() -> None:
    _Settings.key = _key_for({})
    for overrides in _overriding.values():
        overrides["key"] = _key_for(overrides)


def renew_keys() -> None:
    """Replace each key by an equal one. Traces stay valid, but a jitted function drops its shortcut."""
    with _lock:
        _keys.clear()
        _refresh_keys()


def _parse_bool(text: str) -> bool:
    words = {"1": True, "true": True, "t": True, "yes": True, "y": True, "on": True}
    words |= {"0": False, "false": False, "f": False, "no": False, "n": False, "off": False}
    if text.lower() not in words:
        raise ValueError(f"expected 1, 0, true or false, got {text!r}")
    return words[text.lower()]


class Option:
    """One option. Calling it gives a context manager, or a decorator, that sets it for this thread."""

    def __init__(
        self,
        name: str,
        default: Any,
        help: str,
        *,
        traced: bool = False,
        choices: Sequence[Any] | None = None,
        parse: Callable[[str], Any] | None = None,
    ) -> None:
        self.name, self.default, self.traced, self.choices = name, default, traced, choices
        self.__name__ = name.removeprefix("jax_")
        self.__doc__ = help
        value = default
        if text := os.environ.get(name.upper()):
            parse = parse or (_parse_bool if isinstance(default, bool) else int if isinstance(default, int) else str)
            try:
                value = self._checked(parse(text))
            except ValueError as error:
                raise ValueError(f"The environment variable {name.upper()} is invalid: {error}") from None
        with _lock:
            registry[name] = self
            self.set(value)

    @property
    def value(self) -> Any:
        return getattr(settings, self.name)

    def _checked(self, value: Any) -> Any:
        if self.choices is not None and value not in self.choices:
            raise ValueError(f"{self.name} must be one of {list(self.choices)}, got {value!r}.")
        if isinstance(self.default, bool):
            return _parse_bool(value) if isinstance(value, str) else bool(value)
        if isinstance(self.default, int) and not isinstance(value, int):
            raise ValueError(f"{self.name} must be an integer, got {value!r}.")
        return value

    def set(self, value: Any) -> None:
        with _lock:
            setattr(_Settings, self.name, self._checked(value))
            if self.traced:
                _refresh_keys()

    def __call__(self, new_val: Any = _UNSET) -> Any:
        if new_val is _UNSET:
            if not isinstance(self.default, bool):
                raise TypeError(f"The context manager for {self.name} needs a value.")
            new_val = True
        return self._override(self._checked(new_val))

    @contextlib.contextmanager
    def _override(self, value: Any) -> Iterator[None]:
        previous = settings.__dict__.get(self.name, _UNSET)
        self._set_for_thread(value)
        try:
            yield
        finally:
            self._set_for_thread(previous)

    def _set_for_thread(self, value: Any) -> None:
        overrides = settings.__dict__
        with _lock:
            overrides.pop("key", None)
            if value is _UNSET:
                del overrides[self.name]
            else:
                overrides[self.name] = value
            if overrides:
                overrides["key"] = _key_for(overrides)
                _overriding[id(overrides)] = overrides
            else:
                del _overriding[id(overrides)]

    def __bool__(self) -> bool:
        raise TypeError(f"Read {self.name} through its `.value`.")


class Config:
    """`cotan.config`: read an option as an attribute, and change it with `update`."""

    def update(self, name: str, val: Any) -> None:
        """Set an option for every thread."""
        self._option(name).set(val)

    def read(self, name: str) -> Any:
        """The value of an option in this thread."""
        return self._option(name).value

    def config_with_absl(self) -> None:
        """Give each option an Abseil flag, such as `--jax_enable_x64`, for `absl.app.run` to parse."""
        from cotan._core.flags import define_flags

        define_flags()

    def parse_flags_with_absl(self) -> None:
        """Like `config_with_absl`, and apply those flags now."""
        from cotan._core.flags import parse_flags

        parse_flags()

    @property
    def values(self) -> dict[str, Any]:
        """Every option and its value."""
        return {name: option.value for name, option in registry.items()}

    @property
    def x64_enabled(self) -> bool:
        return settings.jax_enable_x64

    def __getattr__(self, name: str) -> Any:
        return self.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in registry:
            raise AttributeError(f"An option cannot be assigned to. Write `config.update({name!r}, {value!r})`.")
        super().__setattr__(name, value)

    def _option(self, name: str) -> Option:
        if name not in registry:
            raise AttributeError(f"Unrecognized config option: {name}. `config.values` lists them all.")
        return registry[name]


config = Config()

enable_x64 = Option("jax_enable_x64", False, "Use 64-bit types, and make them the default.", traced=True)
disable_jit = Option("jax_disable_jit", False, "Run jitted functions and loops as plain Python.", traced=True)
debug_nans = Option("jax_debug_nans", False, "Raise an error when an operation makes a NaN.", traced=True)
debug_infs = Option("jax_debug_infs", False, "Raise an error when an operation makes an infinity.", traced=True)
check_tracer_leaks = Option("jax_check_tracer_leaks", False, "Fail when a tracer outlives its trace.", traced=True)
enable_checks = Option("jax_enable_checks", False, "Type-check every traced program.")
log_compiles = Option("jax_log_compiles", False, "Log each compilation.")
explain_cache_misses = Option("jax_explain_cache_misses", False, "Log why a jitted function was traced again.")
numpy_rank_promotion = Option(
    "jax_numpy_rank_promotion",
    "allow",
    "What broadcasting does with arrays of different ranks.",
    traced=True,
    choices=("allow", "warn", "raise"),
)
numpy_dtype_promotion = Option(
    "jax_numpy_dtype_promotion",
    "standard",
    "With 'strict', only weakly typed values are promoted.",
    traced=True,
    choices=("standard", "strict"),
)
default_matmul_precision = Option(
    "jax_default_matmul_precision", None, "The precision of contractions that name none.", traced=True
)
default_prng_impl = Option(
    "jax_default_prng_impl",
    "threefry2x32",
    "The generator behind new keys.",
    traced=True,
    choices=("threefry2x32", "rbg", "unsafe_rbg"),
)
threefry_partitionable = Option(
    "jax_threefry_partitionable", True, "Use the random stream that can be split across devices.", traced=True
)
traceback_filtering = Option(
    "jax_traceback_filtering",
    "auto",
    "With 'off', tracebacks keep Cotan's own frames.",
    choices=("auto", "off", "tracebackhide", "remove_frames", "quiet_remove_frames"),
)
num_cpu_devices = Option("jax_num_cpu_devices", -1, "How many CPU devices to show. Set it before their first use.")
enable_compilation_cache = Option("jax_enable_compilation_cache", True, "Keep compiled programs on disk.")
compilation_cache_dir = Option("jax_compilation_cache_dir", None, "Where to keep them; the user's cache by default.")
compilation_cache_max_size = Option("jax_compilation_cache_max_size", 1 << 30, "The disk cache's limit in bytes.")
async_dispatch = Option("jax_cpu_enable_async_dispatch", True, "Let a long call return before it has finished.")

check_bounds = Option("cotan_check_bounds", False, "Raise IndexError for an index that is out of range.", traced=True)
interpret = Option("cotan_interpret", False, "Run traced programs on the reference interpreter.", traced=True)
num_threads = Option(
    "cotan_num_threads", 0, "Threads for compiled code; 0 means every core this process may use.", traced=True
)
cpu_target = Option(
    "cotan_cpu_target",
    "host",
    "The width of the vectors to generate code for.",
    traced=True,
    choices=("host", "512", "avx2", "128"),
)
debug = Option("cotan_debug", "", "Compiler stages to print: any of program, kernels, llvm and time, or 1 for all.")
