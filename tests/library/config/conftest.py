from tests.util.conftest import record_factory  # noqa: F401
