"""What a failed test shows of its simulations."""

import pytest


def add_options(parser: pytest.Parser) -> None:
    pass
