"""What `jit(f).trace(...)`, `.lower(...)` and `.compile()` return."""

from cotan._transforms.ahead_of_time import ArgInfo, Compiled, CompilerOptions, Lowered, Traced, Wrapped

__all__ = ["ArgInfo", "Compiled", "CompilerOptions", "Lowered", "Traced", "Wrapped"]
