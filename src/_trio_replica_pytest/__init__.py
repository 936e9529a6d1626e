"""The pytest plugin of `trio_replica.testing`.

pytest loads this wherever the package is installed. It lives outside the package, and imports
it only for a test that needs it, so that everybody's other tests stay as they were.
"""

import pytest

from . import exercised, failures, seeds, shrinking


def pytest_addoption(parser: pytest.Parser) -> None:
    seeds.add_options(parser)
    failures.add_options(parser)
    shrinking.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    seeds.add_markers(config)
    for module in seeds, failures:
        config.pluginmanager.register(module)
    config.pluginmanager.register(shrinking.Shrinker(config))
    config.pluginmanager.register(exercised.Tally())
