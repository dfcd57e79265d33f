"""Makes `devmem run` and its program look like one process to whoever sends a signal."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from collections.abc import Callable

# All that a program can handle, except these. Some are about this process itself: its faults, its children
# and its files. Those of job control must stop both processes.
_OWN = (
    "SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGSYS", "SIGCHLD", "SIGPIPE", "SIGXFSZ",
    "SIGTSTP", "SIGTTIN", "SIGTTOU",
)  # fmt: skip
_FORWARDED = signal.valid_signals() - {getattr(signal, name) for name in _OWN}
_PR_SET_PDEATHSIG = 1


class Forwarder:
    """Passes on to the program each signal that was sent to this process alone.

    Ctrl-C and most job schedulers signal the whole process group. The program then has its copy already, and
    a second would interrupt its clean-up. A signal does not say how it was sent. So an idle *witness* process
    sits in the same group with these signals blocked, and is asked whether it got the signal too.

    The witness calls `clean_up` if this process is killed.
    """

    def __init__(self, clean_up: Callable[[], None]) -> None:
        questions, self._ask = os.pipe()
        self._answers, answer = os.pipe()
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        self._witness = os.fork()
        if not self._witness:
            try:
                os.close(self._ask)
                _witness(questions, answer)
                clean_up()
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        os.close(questions)
        os.close(answer)

    def forward_to(self, send: Callable[[int], None]) -> None:
        def forward(number: int, frame: object) -> None:
            # One handler can interrupt another and read its answer. So an answer names the signal to send.
            with suppress(OSError, ValueError):  # The witness was killed.
                os.write(self._ask, bytes([number]))
                (number,) = os.read(self._answers, 1)
            if number:
                send(number)

        # One that is ignored here, as under nohup, is ignored by the program too, unless that sets a handler.
        for number in _FORWARDED:
            signal.signal(number, forward)

    def close(self) -> None:
        with suppress(OSError):
            os.kill(self._witness, signal.SIGKILL)
            os.waitpid(self._witness, 0)


def _witness(questions: int, answer: int) -> None:
    """Answer each signal's number with 0 if it came here too, or else with that number."""
    while question := os.read(questions, 1):
        time.sleep(0.005)  # A scheduler may signal the processes one by one.
        got_it = question[0] in signal.sigpending()
        if got_it:
            signal.sigwait([question[0]])
        os.write(answer, b"\0" if got_it else question)


def die_with_parent() -> Callable[[], object] | None:
    """A step for a child to run before its program, so that SIGKILL of this process ends it too."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def die_by(number: int) -> NoReturn:
    """End this process by the signal that ended the program."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The program's core dump is the one that matters.
    with suppress(OSError):  # SIGKILL takes no handler.
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
