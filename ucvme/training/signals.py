"""SIGINT and SIGTERM: at once between stages, where all is saved, and after a save within one."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ucvme.errors import Interrupted


@contextmanager
def _handled(handler: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {kind: signal.signal(kind, lambda number, _: handler(number)) for kind in wanted}
    try:
        yield
    finally:
        for kind, earlier in previous.items():
            signal.signal(kind, earlier)


def _stop(kind: int) -> None:
    raise Interrupted(kind)


def stopping_on_signals() -> AbstractContextManager[None]:
    return _handled(_stop)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the signals in a list, so that the loop can save before it stops."""
    received: list[int] = []

    def note(kind: int) -> None:
        if kind == signal.SIGINT and kind in received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        received.append(kind)

    with _handled(note):
        yield received
    if received:  # it came during the last save
        _stop(received[0])
