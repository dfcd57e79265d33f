"""A breadth-first walk of Python's heap from the names that a user knows."""

from __future__ import annotations

import contextvars
import gc
import inspect
import sys
import time
import traceback
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._core.buffers.buffer import Buffer
from ..._core.buffers.host_buffer import HostBuffer
from ..._core.contexts.context import Context
from ..._core.heap import namespaces
from ..._core.origins import is_users_file
from ..._native.allocation import Allocation, NativePool
from ..._native.sites import describe

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType

_CHUNK = 512
_SLICE = 1 << 16
_ATOMS = frozenset(map(id, [int, float, complex, str, bytes, bool, type(None)]))
# devmem's own books refer to every allocation, and keep none of them alive.
_NOT_ENTERED = _ATOMS.union(map(id, [Allocation, Context, NativePool]))
BUFFERS = (Buffer, HostBuffer)
_PACKAGE = __name__.partition(".")[0]


class Root(NamedTuple):
    """A variable. A local has its `function` and `line`, and a global only its `file`."""

    name: str
    is_users: bool
    file: str = ""
    line: int = 0
    function: str = ""

    def where(self) -> str:
        if self.function:
            return f"a local at {describe(self.file, self.line, self.function)}"
        return "a ContextVar" if self.name.endswith(".get()") else ""


@contextmanager
def without_collector() -> Iterator[None]:
    """A collection would be slow with all that a search allocates, and would change the answer."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables that leaves nothing behind on the frame."""
    names = frame.f_locals
    copy = dict(names)
    # Before Python 3.13 this is a snapshot that the frame keeps, and with it whatever is deleted later.
    # It is left alone if a debugger or the program's own call of locals() is using it.
    is_snapshot = type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and frame.f_trace is None and sys.getrefcount(names) <= 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            names.pop(name, None)
    return copy


def _frames(crash: BaseException | None) -> Iterator[FrameType]:
    """Those that are running, and those that were when `crash` ended the program."""
    if crash is not None:
        yield from reversed([frame for frame, _ in traceback.walk_tb(crash.__traceback__)])
    for top in sys._current_frames().values():
        yield from [frame for frame, _ in traceback.walk_stack(top)]


def _roots(crash: BaseException | None, users: bool) -> Iterator[tuple[Root, object]]:
    """The user's variables with their values, or else all the others."""
    for frame in _frames(crash):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_module = getattr(sys.modules.get(module), "__dict__", None) is frame.f_globals
        has_locals = module.partition(".")[0] != _PACKAGE and (code.co_name != "<module>" or not is_module)
        if has_locals and is_users_file(code.co_filename) == users:
            for name, value in local_variables(frame).items():
                yield Root(str(name), users, code.co_filename, frame.f_lineno or 0, code.co_name), value
    for variable, value in contextvars.copy_context().items() if users else ():
        if not variable.name.startswith(_PACKAGE):
            yield Root(f"{variable.name}.get()", True), value
    if users and (crash is None or crash is not getattr(sys, "last_value", None)):
        for name in ("last_traceback", "last_value"):
            yield Root(f"sys.{name}", True), getattr(sys, name, None)
    for module, names in namespaces():
        file = names.get("__file__")
        file = file if isinstance(file, str) else ""
        is_users = module == "__main__" or bool(file and is_users_file(file))
        if module.partition(".")[0] != _PACKAGE and is_users == users:
            file = file or _main_file(module)
            for name, value in sorted(dict(names).items(), key=lambda item: str(item[0]).startswith("_")):
                yield Root(f"{module}.{name}", users, file), value


def _main_file(module: str) -> str:
    """Python removes a script's ``__file__`` when it ends, but leaves its loader."""
    return (
        str(getattr(getattr(sys.modules.get(module), "__loader__", None), "path", module))
        if module == "__main__"
        else module
    )


def family(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *[each for child in children for each in family(child)]]


class HeapSearch:
    """Looks for the objects that hold some memory.

    `readers` has their classes. For each there is a function that gives the memory that an object holds, or
    None if it is not among that looked for.

    `gc.get_referents` is asked about many objects at a time, and only that chunk is remembered for each
    result. The exact parent is looked up afterwards, for the few objects on a path.
    """

    def __init__(self, readers: dict[type, Callable[[Any], Any]], seconds: float) -> None:
        self.found: dict[Any, Any] = {}  # For each piece of memory, the nearest object that holds it.
        self.roots: dict[int, list[Root]] = {}  # By the id of the value.
        self.stopped_early = False
        self.visited = 0
        # Classes go by their ids, as a program's metaclass may have made them unhashable.
        self._readers = {id(kind): read for kind, read in readers.items()}
        self._deadline = time.monotonic() + seconds
        self._source: dict[int, list[Any] | None] = {id(names): None for _, names in namespaces()}
        self._source.update(dict.fromkeys(map(id, list(sys.modules.values()))))
        self._parents: dict[int, dict[int, Any]] = {}
        self._chunks: list[list[Any]] = []

    def out_of_time(self, grace: float = 0.0) -> bool:
        late = time.monotonic() > self._deadline + grace
        self.stopped_early |= late
        return late

    def run(self, wanted: int | None, crash: BaseException | None, *, only_users: bool = False) -> None:
        """Search until `wanted` pieces of memory are found, or to the end."""
        for users in [True] if only_users else [True, False]:
            if len(self.found) == wanted:
                return
            tier = [(root, value) for root, value in _roots(crash, users) if id(type(value)) not in _ATOMS]
            for root, value in tier:
                if id(value) not in self._source:
                    self.roots.setdefault(id(value), []).append(root)
            queue, done = self._admit([value for _, value in tier], None), 0
            while done < len(queue) and len(self.found) != wanted and not self.out_of_time():
                chunk = queue[done : done + _CHUNK]
                done += len(chunk)
                self._chunks.append(chunk)
                referents = gc.get_referents(*chunk)
                for start in range(0, len(referents), _SLICE):
                    if start and self.out_of_time():
                        return
                    queue += self._admit(referents[start : start + _SLICE], chunk)

    def _admit(self, objects: list[Any], source: list[Any] | None) -> list[Any]:
        """Record the objects not seen before, and return those to look inside."""
        seen, fresh = self._source, []
        for each in objects:
            if (kind := id(type(each))) not in _NOT_ENTERED and (key := id(each)) not in seen:
                seen[key] = source
                fresh.append(each)
                memory = self._readers[kind](each) if kind in self._readers else None
                # An open buffer is the holder that a user knows, even if a handle was met first.
                if memory is not None and (type(each) in BUFFERS or memory not in self.found):
                    self.found[memory] = each
        self.visited += len(fresh)
        return fresh

    def path(self, value: Any) -> list[Any]:
        """The objects from a variable's value to `value`."""
        path = [value]
        while (chunk := self._source[id(path[-1])]) is not None:
            if id(chunk) not in self._parents:
                parents = self._parents[id(chunk)] = {}
                for parent in reversed(chunk):
                    parents.update(dict.fromkeys(map(id, gc.get_referents(parent)), parent))
            if id(path[-1]) not in self._parents[id(chunk)]:  # Another thread has let go of it.
                return []
            path.append(self._parents[id(chunk)][id(path[-1])])
        return path[::-1]

    def referrers(self, value: Any, most: int) -> list[Any]:
        """The visited objects that refer to `value`, nearest first."""
        found: list[Any] = []
        for chunk in self._chunks:
            if len(found) >= most or self.out_of_time(0.3):
                break
            if id(value) in map(id, gc.get_referents(*chunk)):
                found += [each for each in chunk if id(value) in map(id, gc.get_referents(each))]
        return found[:most]

    def cycles(self) -> dict[Any, list[Any]]:
        """For the memory that no variable reaches: a reference cycle that holds each piece."""
        unreached = [each for each in gc.get_objects() if id(each) not in self._source]
        ours = {id(unreached), id(self), *map(id, vars(self).values()), *map(id, self._chunks)}
        parents: dict[int, list[Any]] = {}
        holders = {}
        for count, each in enumerate(unreached):  # The list grows by the containers that gc does not track.
            if not count % _CHUNK and self.out_of_time(0.3):
                break
            if id(each) in ours or (kind := id(type(each))) in _NOT_ENTERED:
                continue
            memory = self._readers[kind](each) if kind in self._readers else None
            if memory is not None and memory not in self.found:
                holders[memory] = each
            for child in gc.get_referents(each):
                if id(type(child)) not in _ATOMS and id(child) not in self._source:
                    if id(child) not in parents and not gc.is_tracked(child):
                        unreached.append(child)
                    parents.setdefault(id(child), []).append(each)
        found = {
            key: _cycle_above(value, parents) for key, value in holders.items() if not self.out_of_time(0.4)
        }
        return {key: cycle for key, cycle in found.items() if cycle}


def _cycle_above(value: Any, parents: dict[int, list[Any]]) -> list[Any]:
    """A cycle among the objects that refer to `value`, in the direction of its references."""
    trail, positions, done = [(value, iter(parents.get(id(value), ())))], {id(value): 0}, set()
    while trail:
        parent = next(trail[-1][1], None)
        if parent is None:
            done.add(id(trail[-1][0]))
            del positions[id(trail.pop()[0])]
        elif id(parent) in positions:
            return [each for each, _ in reversed(trail[positions[id(parent)] :])]
        elif id(parent) not in done:
            positions[id(parent)] = len(trail)
            trail.append((parent, iter(parents.get(id(parent), ()))))
    return []
