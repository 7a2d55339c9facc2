"""The process's limit on open files."""

import resource
from contextlib import suppress


def allow_open_files(wanted: int) -> int:
    """Raises the soft limit, often 1,024, as far as is needed and allowed. Returns how far."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft
