"""Recognises another library's classes without importing that library."""


def derives_from(kind: type, module: str) -> bool:
    """Whether `kind` or one of its bases is defined in `module`, or in a module inside it."""
    return any(f"{base.__module__}.".startswith(f"{module}.") for base in kind.__mro__)
