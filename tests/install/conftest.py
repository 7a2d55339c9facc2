from tests.deploy.conftest import tiny

__all__ = ["tiny"]
