import logging

import pytest


@pytest.fixture
def record_factory():
    """Call this with attributes to set on every log record, as applications do with `rank`."""
    original = logging.getLogRecordFactory()

    def install(**attributes):
        def factory(*args, **kwargs):
            record = original(*args, **kwargs)
            vars(record).update(attributes)
            return record

        logging.setLogRecordFactory(factory)

    yield install
    logging.setLogRecordFactory(original)
