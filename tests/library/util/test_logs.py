"""Whatever an application does to `logging`, writing a line raises nothing."""

import logging
from logging.handlers import BufferingHandler

import pytest

from trio_replica._util.logs import log


@pytest.fixture
def logger():
    logger = logging.Logger("alone", logging.INFO)
    logger.addHandler(BufferingHandler(capacity=100))
    return logger


def records(logger):
    return logger.handlers[0].buffer


def broken(*args, **kwargs):
    raise RuntimeError("the application's own bug")


def test_a_record_has_the_text_the_facts_the_error_and_the_caller(logger):
    error = KeyError("bug")
    log(logger, logging.WARNING, "100% of %s", {"rank": 3}, error=error)
    [record] = records(logger)
    assert (record.name, record.levelname, record.rank) == ("alone", "WARNING", 3)
    assert record.getMessage() == "100% of %s"
    assert record.exc_info[1] is error
    assert record.pathname == __file__
    assert record.funcName == "test_a_record_has_the_text_the_facts_the_error_and_the_caller"


def test_the_loggers_level_applies(logger):
    log(logger, logging.DEBUG, "too fine")
    assert records(logger) == []


def test_a_name_that_the_application_sets_keeps_its_value(logger, record_factory):
    record_factory(rank="theirs")
    with pytest.raises(KeyError):
        logger.info("the usual way", extra={"rank": 3})
    log(logger, logging.INFO, "ours", {"rank": 3, "nnodes": 4, "name": "job"})
    [record] = records(logger)
    assert (record.rank, record.nnodes, record.name) == ("theirs", 4, "alone")


@pytest.mark.parametrize("method", ["makeRecord", "filter", "callHandlers"])
def test_a_broken_factory_filter_or_handler_costs_only_that_line(logger, monkeypatch, method):
    with monkeypatch.context() as patch:
        patch.setattr(logger, method, broken)
        log(logger, logging.INFO, "lost")
    log(logger, logging.INFO, "kept")
    assert [record.getMessage() for record in records(logger)] == ["kept"]


def test_ctrl_c_in_a_handler_still_gets_through(logger):
    def interrupt(record):
        raise KeyboardInterrupt

    logger.handlers[0].emit = interrupt
    with pytest.raises(KeyboardInterrupt):
        log(logger, logging.INFO, "interrupted")
