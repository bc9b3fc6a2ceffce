"""SIGTERM, SIGHUP and Ctrl-C, put off until the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    """A signal handler that notes the signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._interrupts = 0
        self._at_once = False

    def __call__(self, number: int, _: FrameType | None) -> None:
        self.number = self.number or number
        self._interrupts += number == signal.SIGINT
        # The loader's workers may get the signal too, and torch would raise here when they die.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if self._at_once or self._interrupts > 1:
            self.exit()

    @property
    def name(self) -> str:
        return signal.Signals(self.number).name

    def exit(self) -> None:
        raise SystemExit(128 + self.number)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work during which nothing is unsaved."""
        self._at_once = True
        try:
            if self.number:
                self.exit()
            yield
        finally:
            self._at_once = False
