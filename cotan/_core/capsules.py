"""Python's capsules, in which other libraries hand over C functions and DLPack tensors."""

import ctypes
from typing import Any


def capsule_contents(capsule: Any) -> tuple[bytes, int]:
    """A capsule's name, and the address that it holds."""
    # Prototypes of our own leave those of `ctypes.pythonapi`, which every library shares, as they are.
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    name = name_of(capsule)
    return name, address_of(capsule, name)
