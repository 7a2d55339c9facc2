"""The bounds on LoRA adapters, whether they come by a flag or at run time."""

MAX_ADAPTERS = 1024  # names that one replica serves
MAX_HELD = 2 * MAX_ADAPTERS  # adapters on one replica, with those that have no name
MAX_NAME_CHARS = 256
MAX_PATH_CHARS = 1024


def name_problem(name: str) -> str | None:
    """Why a text cannot be an adapter's name, as the end of a sentence."""
    if not 0 < len(name) <= MAX_NAME_CHARS:
        return f"must have 1 to {MAX_NAME_CHARS} characters"
    if not name.isprintable() or "," in name or name != name.strip():
        return "must be printable, with no comma and no space at either end"
    return None
