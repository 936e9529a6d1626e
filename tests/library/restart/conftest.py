import pytest

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401

pytest.register_assert_rewrite("tests.library.restart.story")
