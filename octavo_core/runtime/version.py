"""Which release this is."""

from importlib.metadata import PackageNotFoundError, version


def installed_version() -> str:
    try:
        return version("octavo")
    except PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"
