"""NumPy's functions on Cotan's arrays, which can be traced, differentiated and compiled."""

__all__: list[str] = []
