"""Which seeds a test runs with."""

import argparse
from collections.abc import Generator
from types import FunctionType, ModuleType

import pytest

_MARK = "replica_seeds"
_ARGUMENT = "replica_seed"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("trio-replica")
    group.addoption(
        "--replica-seed",
        type=int,
        metavar="N",
        help="run simulations with this seed alone, to replay a failure",
    )
    group.addoption(
        "--replica-seeds",
        type=_count,
        metavar="N",
        help="run each simulation test with the seeds 0 to N - 1, whatever its mark says",
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a number of seeds from 1 up, not {text!r}")
    return int(text)


def add_markers(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARK}(count): run once for each of the seeds 0 to count - 1, which decide "
        "the simulated network and the order of trio's tasks",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.getoption("--replica-seeds") and config.getoption("--replica-seed") is not None:
        raise pytest.UsageError(
            "give --replica-seed to replay one seed or --replica-seeds to try many, but not both"
        )


def _marked_count(metafunc: pytest.Metafunc) -> int | None:
    mark = metafunc.definition.get_closest_marker(_MARK)
    if mark is None:
        return None
    match [*mark.args, *mark.kwargs.values()]:
        case [int(count)] if count > 0 and set(mark.kwargs) <= {"count"}:
            return count
    pytest.fail(
        f"{metafunc.definition.name}: {_MARK} takes the number of seeds, "
        f"as in @pytest.mark.{_MARK}(100)",
        pytrace=False,
    )


def _looks_like_a_simulation(metafunc: pytest.Metafunc) -> bool:
    """It is on the mock clock, in a module that has imported from `trio_replica.testing`."""

    def origin(value: object) -> str:
        if isinstance(value, ModuleType):
            return value.__name__
        return value.__module__ if isinstance(value, FunctionType) else ""

    return "autojump_clock" in metafunc.fixturenames and any(
        origin(value).startswith("trio_replica.testing") for value in vars(metafunc.module).values()
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    count = _marked_count(metafunc)
    sweep = metafunc.config.getoption("--replica-seeds")
    if sweep and (count or _looks_like_a_simulation(metafunc)):
        count = sweep
    if count is None:
        return
    replay = metafunc.config.getoption("--replica-seed")
    seeds = range(count) if replay is None else [replay]
    if _ARGUMENT not in metafunc.fixturenames:
        metafunc.fixturenames.append(_ARGUMENT)
    metafunc.parametrize(_ARGUMENT, seeds, ids="seed{}".format)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, None]:
    seed = item.config.getoption("--replica-seed")
    swept = item.get_closest_marker(_MARK) or item.config.getoption("--replica-seeds")
    if swept and hasattr(item, "callspec"):
        seed = item.callspec.params.get(_ARGUMENT, seed)
    if seed is None:
        yield
        return

    from trio_replica.testing._seeds import seeded

    with seeded(seed):
        yield
