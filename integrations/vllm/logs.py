"""Importing vLLM's API server raises the root logger and its handlers to ERROR, which would hide our warnings."""

import logging

from rollscope.tracer.losses import logger


def keep_warnings_visible() -> None:
    """A level that the user has set on the `rollscope` logger itself stands."""
    if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.WARNING):
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: record.levelno < logging.ERROR)  # The root's handlers still take the rest.
        logger.addHandler(handler)
        logger.setLevel(logging.WARNING)
