"""The primitives, and the functions that bind them without promoting types or broadcasting ranks."""

__all__: list[str] = []
