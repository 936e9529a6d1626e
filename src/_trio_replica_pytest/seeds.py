"""Which seeds a test runs with."""

from collections.abc import Generator

import pytest

_MARK = "replica_seeds"
_ARGUMENT = "replica_seed"


def add_options(parser: pytest.Parser) -> None:
    parser.getgroup("trio-replica").addoption(
        "--replica-seed",
        type=int,
        metavar="N",
        help="run simulations with this seed alone, to replay a failure",
    )


def add_markers(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARK}(count): run once for each of the seeds 0 to count - 1, which decide "
        "the simulated network and the order of trio's tasks",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker(_MARK)
    if mark is None:
        return
    match [*mark.args, *mark.kwargs.values()]:
        case [int(count)] if count > 0 and set(mark.kwargs) <= {"count"}:
            replay = metafunc.config.getoption("--replica-seed")
            seeds = range(count) if replay is None else [replay]
        case _:
            pytest.fail(
                f"{metafunc.definition.name}: {_MARK} takes the number of seeds, "
                f"as in @pytest.mark.{_MARK}(100)",
                pytrace=False,
            )
    if _ARGUMENT not in metafunc.fixturenames:
        metafunc.fixturenames.append(_ARGUMENT)
    metafunc.parametrize(_ARGUMENT, seeds, ids="seed{}".format)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, None]:
    seed = item.config.getoption("--replica-seed")
    if item.get_closest_marker(_MARK) and hasattr(item, "callspec"):
        seed = item.callspec.params[_ARGUMENT]
    if seed is None:
        yield
        return

    from trio_replica.testing._seeds import seeded

    with seeded(seed):
        yield
