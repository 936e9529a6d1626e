from tests.launcher.conftest import lab  # noqa: F401
