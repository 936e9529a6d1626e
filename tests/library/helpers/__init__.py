"""What the tests of several parts share."""

import pytest

pytest.register_assert_rewrite("tests.library.helpers.story", "tests.library.helpers.loopback")
