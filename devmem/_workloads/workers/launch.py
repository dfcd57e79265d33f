"""Starts a process as multiprocessing's "spawn" method does, but without running the user's script in it.

`Process.start()` always makes the child run the parent's main script again, and has no option against it.
A plain subprocess is not enough either: `multiprocessing.parent_process()` would be None there, and it would
start its own resource tracker, which deletes at exit every `SharedMemory` that a task had only attached to.

So we start the command that "spawn" would start, and write its input ourselves: one pickle of settings, in
which no script is named, and one of the `Process` to run. The standard library does not document that input,
nor the helpers used here, but it has no documented way to make a child of multiprocessing without the script.
"""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker, spawn
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from ..._system.processes import start_python

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

if sys.platform == "win32":
    import msvcrt
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

__all__ = ["Connection", "launch"]


@contextmanager
def launch(
    target: Callable[..., None], args: tuple[object, ...], env: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
    """Run ``target(connection, *args)`` in a new process. Yield it and our end of the connection.

    Stay in the block until the process has ended: leaving tells it that its parent is gone. The process
    starts with SIGINT blocked, and the signal stays blocked in the calling thread too.
    """
    for stream in (sys.stdout, sys.stderr):  # What we have printed comes before what the child prints.
        with suppress(Exception):
            stream.flush()
    with ExitStack() as until_ended:
        ours, theirs = multiprocessing.Pipe()
        with theirs, ExitStack() as until_started:
            child_input = _child_input(target, theirs, args)
            reader, writer = os.pipe()
            until_ended.callback(os.close, writer)
            if sys.platform == "win32":
                until_ended.callback(os.close, reader)  # The child copies the handle out of this process.
                command = _command(parent_pid=os.getpid(), pipe_handle=msvcrt.get_osfhandle(reader))
                options: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}  # No Ctrl-C.
            else:
                until_started.callback(os.close, reader)
                tracker = resource_tracker.getfd()
                assert tracker is not None
                command = _command(tracker_fd=tracker, pipe_handle=reader)
                options: dict[str, Any] = {"pass_fds": (tracker, reader, theirs.fileno())}
                # The child inherits the mask, so Ctrl-C cannot end it before it has set its handler.
                # This must follow getfd(), which unblocks the signal when it starts the tracker.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            process = start_python(command, {**os.environ, **env}, **options)
        # If the child has died already, the caller learns of it from the exit code.
        with suppress(OSError), open(writer, "wb", closefd=False) as pipe:
            pipe.write(child_input)
        yield process, ours


def _command(**handles: int) -> list[str]:
    """The command line, which carries this interpreter's own options such as -O, -W and -X."""
    command = spawn.get_command_line(**handles)
    if "-c" in command:  # A frozen application takes no interpreter options.
        command.insert(1, "-P")  # No file in the working directory may stand in for a standard module.
    return command


def _child_input(target: Callable[..., None], connection: Connection, args: tuple[object, ...]) -> bytes:
    # "" stands for the working directory, which may have changed since the user's modules were imported.
    first_directory = getattr(multiprocessing.process, "ORIGINAL_DIR", None) or ""
    path = [entry or first_directory for entry in sys.path]
    # The child needs our path to find devmem. While it imports devmem, the standard library comes first, so
    # that a user's own queue.py is not taken for the standard module. `_run` then sets the true order.
    settings = {"sys_path": [os.path.dirname(os.__file__), *path], "sys_argv": sys.argv}
    process = multiprocessing.get_context("spawn").Process(
        target=_run, args=(path, target, connection, *args), daemon=False
    )
    file = io.BytesIO()
    pickle.dump(settings, file)
    pickler = ForkingPickler(file)
    reducers: dict[type, Callable[[Any], Any]] = dict(pickler.dispatch_table)
    # The key lets a task use a Manager's proxies. It refuses to be pickled outside `Process.start()`, so that
    # it cannot be sent over a network by accident. Here it goes down a private pipe, as it does there.
    reducers[type(process.authkey)] = lambda key: (type(key), (bytes(key),))
    if sys.platform != "win32":  # The child inherits the descriptor under the same number.
        reducers[Connection] = lambda end: (Connection, (end.fileno(),))
    pickler.dispatch_table = reducers
    pickler.dump(process)
    return file.getvalue()


def _run(path: list[str], target: Callable[..., None], connection: Connection, *args: object) -> None:
    """The child's first function."""
    sys.path[:] = path
    if sys.platform != "win32":
        os.set_inheritable(connection.fileno(), False)  # The programs that it runs have no use for it.
    target(connection, *args)
