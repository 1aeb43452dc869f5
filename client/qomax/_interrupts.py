"""Detection of a Ctrl-C whose `KeyboardInterrupt` a training library catches."""

import signal
import threading
from types import FrameType
from typing import Any, ClassVar, Self


class InterruptMonitor:
    """A context manager that counts each `KeyboardInterrupt` that the SIGINT handler raises.

    It has no effect outside of the main thread, which alone receives the exception.
    """

    interrupt_count: ClassVar[int] = 0
    _previous_handler: Any = None

    @property
    def is_active(self) -> bool:
        return callable(self._previous_handler)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.getsignal(signal.SIGINT)
            if self.is_active:
                signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *_: object) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        current_handler: object = signal.getsignal(signal.SIGINT)
        if is_main_thread and current_handler is self:
            signal.signal(signal.SIGINT, self._previous_handler)

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        try:
            self._previous_handler(signum, frame)
        except KeyboardInterrupt:
            InterruptMonitor.interrupt_count += 1
            raise
