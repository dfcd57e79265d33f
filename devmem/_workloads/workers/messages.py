"""Calls and their outcomes as bytes, so that what cannot be pickled fails one call and not its worker."""

from __future__ import annotations

import io
import marshal
import pickle
import traceback
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ..share.arrays import by_reference


class RemoteTraceback(Exception):
    """The cause of a task's exception: its traceback in the worker, as text."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # np.asarray() turns a shared array into a plain one over the same memory.
        if type(value) is np.ndarray and (reduced := by_reference(value)):
            return reduced
        # cloudpickle drops a function's file name, which tracebacks and sites need.
        if type(value) is CodeType:
            with suppress(ValueError):  # Generated code can have constants that marshal does not take.
                return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        pickled = b""
        with suppress(Exception):
            pickled = dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)).rstrip())

    def exception(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(f"the task raised an exception that cannot be pickled: {self.summary}")
        error.__cause__ = RemoteTraceback(f"in the worker:\n{self.traceback}")
        return error


def unpack(outcome: bytes | Failure) -> Any:
    if isinstance(outcome, Failure):
        raise outcome.exception()
    return pickle.loads(outcome)
