"""Text for a terminal, some of which came from the user or from a file."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[object]], figures: int = 0) -> str:
    """Aligned columns. The first `figures` of them are aligned on the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = [
        "  ".join(f"{cell:{'>' if n < figures else '<'}{width}}" for n, (cell, width) in enumerate(zip(row, widths)))
        for row in cells
    ]
    return "\n".join(map(str.rstrip, lines))
