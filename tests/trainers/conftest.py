from tests.deterministic.conftest import cached, folder

__all__ = ["cached", "folder"]
