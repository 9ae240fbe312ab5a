"""Lets SIGTERM and Ctrl-C end a run at a step that can be saved."""

import signal
import threading
from types import FrameType
from typing import Self


class Signals:
    """While entered, notes a signal in `received`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0

    def __enter__(self) -> Self:
        may_handle = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
        self._earlier = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
