import pytest

from tests.core.conftest import no_scheduler  # noqa: F401

pytest.register_assert_rewrite("tests.restart.story")
