from tests.commands.conftest import picca

__all__ = ["picca"]
