"""Say what is going on when it takes a while."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

PATIENCE_SECONDS = 2.0
# A child of scvi-tools' logger, so that `scvi.settings.verbosity` governs it.
_LOGGER = logging.getLogger("scvi.tissuevi")


@contextmanager
def announced(work: str) -> Iterator[None]:
    """Log the `work` if it is still running after a moment."""
    timer = Timer(PATIENCE_SECONDS, _LOGGER.info, [f"{work}..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
