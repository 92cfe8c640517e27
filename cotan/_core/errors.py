"""JAX's exception classes, with messages that name the cause, the user's line and a way out."""

from typing import Any

from cotan._core.source import with_user_line


def _describe(tracer: Any) -> str:
    return tracer._describe() if hasattr(tracer, "_describe") else str(tracer)


class JAXTypeError(TypeError):
    """The base of the type errors that tracing raises."""


class JAXIndexError(IndexError):
    """The base of the index errors that tracing raises."""


class ConcretizationTypeError(JAXTypeError):
    """Python needed the value of an array that is being traced, and so has none yet."""

    def __init__(self, tracer: Any, context: str = "", way_out: str = "") -> None:
        way_out = way_out or "Compute the value with NumPy, or make the argument it comes from static (static_argnums)."
        super().__init__(
            with_user_line(
                f"Abstract tracer value encountered where concrete value is expected: {_describe(tracer)}\n"
                f"{context}\n{way_out}"
            )
        )


class TracerBoolConversionError(ConcretizationTypeError):
    """Python control flow depends on a traced value."""

    def __init__(self, tracer: Any) -> None:
        JAXTypeError.__init__(
            self,
            with_user_line(
                f"Attempted boolean conversion of {_describe(tracer)}\n"
                "`if`, `while`, `and`, `or` and `not` need a value now. Use jnp.where, lax.cond or lax.while_loop, "
                "or make the argument it comes from static (static_argnums)."
            ),
        )


class TracerArrayConversionError(JAXTypeError):
    """A traced value was passed to NumPy."""

    def __init__(self, tracer: Any) -> None:
        super().__init__(
            with_user_line(
                f"The numpy.ndarray conversion method __array__() was called on {_describe(tracer)}\n"
                "Use cotan.numpy in place of numpy; to index a NumPy array, pass it through jnp.asarray first."
            )
        )


class TracerIntegerConversionError(JAXTypeError):
    """A traced value was used where Python needs an integer."""

    def __init__(self, tracer: Any) -> None:
        super().__init__(
            with_user_line(
                f"The __index__() method was called on {_describe(tracer)}\n"
                "Sizes, `range` and list indices need a value now. Use lax.fori_loop or index an array, "
                "or make the argument it comes from static (static_argnums)."
            )
        )


class NonConcreteBooleanIndexError(JAXIndexError):
    """A traced boolean mask was used as an index, so the result's shape is unknown."""

    def __init__(self, tracer: Any) -> None:
        super().__init__(
            with_user_line(
                f"Array boolean indices must be concrete; got {tracer}\n"
                "The result's shape would depend on the mask's values. Use jnp.where(mask, x, fill) instead."
            )
        )


class UnexpectedTracerError(JAXTypeError):
    """A tracer was used after the transformation that made it had ended."""


class KeyReuseError(JAXTypeError):
    """A random key was consumed twice."""


class JaxprTypeError(TypeError):
    """A jaxpr is not well typed."""


class JaxRuntimeError(RuntimeError):
    """A compiled program failed while it ran."""


class InconclusiveDimensionOperation(Exception):
    """An operation on sizes has no definite answer."""


class TypePromotionError(ValueError):
    """Two dtypes have no common type."""


def leaked_tracer(tracer: Any) -> UnexpectedTracerError:
    return UnexpectedTracerError(
        with_user_line(
            f"Encountered an unexpected tracer: {_describe(tracer)}\n"
            "It escaped from a transformation that has ended, through a global, an attribute or a container. "
            "Return the value from the transformed function instead of storing it."
        )
    )
