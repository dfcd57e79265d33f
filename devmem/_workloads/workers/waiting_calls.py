"""Calls that wait for a worker. Each is pickled when it is submitted, and so has its arguments as they were.

A thousand calls may all pass one large array. So a pickle is cut into pieces, and equal pieces are stored
once. If they still add up to too much, the next call has to wait.
"""

from __future__ import annotations

import pickle
import threading
from typing import Any

from . import script_globals

_PIECE = 1 << 20
_MAX_BYTES = 256 << 20


class _Piece:
    __slots__ = ("content", "users")

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.users = 0


class WaitingCalls:
    def __init__(self) -> None:
        self._pieces: dict[bytes, _Piece] = {}
        self._nbytes = 0
        self._shrunk = threading.Condition()

    def wait_for_room(self) -> None:
        with self._shrunk:
            self._shrunk.wait_for(lambda: self._nbytes <= _MAX_BYTES)

    def add(self, task: object) -> WaitingCall:
        call = WaitingCall(self)
        try:
            script_globals.Pickler(call, pickle.HIGHEST_PROTOCOL).dump(task)
        except BaseException:
            call.drop()
            raise
        return call

    def store(self, content: bytes, pieces: list[_Piece]) -> None:
        with self._shrunk:
            piece = self._pieces.setdefault(content, _Piece(content))
            self._nbytes += 0 if piece.users else len(content)
            piece.users += 1
            pieces.append(piece)

    def release(self, pieces: list[_Piece]) -> None:
        with self._shrunk:
            while pieces:
                piece = pieces.pop()
                piece.users -= 1
                if not piece.users:
                    self._nbytes -= len(piece.content)
                    del self._pieces[piece.content]
            self._shrunk.notify_all()


class WaitingCall:
    """To the pickler it is a file. That writes a large array in one call, so its pieces always line up."""

    def __init__(self, calls: WaitingCalls) -> None:
        self._calls = calls
        self._pieces: list[_Piece] = []

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), _PIECE):
            self._calls.store(bytes(view[start : start + _PIECE]), self._pieces)

    def take(self) -> bytes:
        """The whole pickle. The call no longer waits."""
        try:
            return b"".join([piece.content for piece in self._pieces])
        finally:
            self.drop()

    def drop(self) -> None:
        self._calls.release(self._pieces)
