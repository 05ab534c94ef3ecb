from tests.resume.conftest import picca

__all__ = ["picca"]
