"""Writing protocol buffers."""


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(8 * number) + _varint(value)
    content = value.encode(errors="replace") if isinstance(value, str) else value
    return _varint(8 * number + 2) + _varint(len(content)) + content


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Each field is its number and its value: a whole number, text or another message."""
    return b"".join([_field(*field) for field in fields])
