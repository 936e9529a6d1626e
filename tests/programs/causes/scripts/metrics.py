"""An error that does no harm: it is caught and logged, with its traceback, to standard error."""

import logging


def send():
    raise OSError("the metrics server is busy")


def upload():
    try:
        send()
    except OSError:
        logging.exception("could not upload the metrics; carrying on")
