"""Progress bars, on standard error, whenever the package logs at INFO."""

import logging
import sys

from tqdm import tqdm


def progress_bar(title: str, total: int, initial: int = 0, brief: bool = True) -> tqdm:
    """A `brief` bar shows only if the work is slow. In a log file, bars redraw seldom."""
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        delay=2 if brief else 0,
        leave=not brief,
        mininterval=0.1 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=not logging.getLogger("ucvme").isEnabledFor(logging.INFO),
    )
