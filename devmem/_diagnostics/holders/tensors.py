"""Says which variables hold PyTorch's tensors. No hook sees those being made, so they have no line."""

from __future__ import annotations

import linecache
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._backends import pytorch
from ..._core.heap import instances
from ..._core.ledger import ledger
from .naming import as_seen
from .paths import expression, remarks
from .search import HeapSearch, family, without_collector

if TYPE_CHECKING:
    from collections.abc import Collection

    from ..._core.ledger import Line
    from .search import Root

_SECONDS = 0.5


class TensorHolder(NamedTuple):
    """A variable, and the tensors that it leads to."""

    name: str
    example: str  # The path to one of them.
    advice: str
    device: str
    tensor_count: int
    nbytes: int
    has_graphs: bool  # Whether its tensors keep autograd graphs, which can hold far more.
    is_model: bool  # Whether it holds parameters.
    line: Line | None  # Where the program adds to it, if only one line does.


def tensor_addresses() -> set[int]:
    """Of the device memory under all of the program's tensors."""
    kind = pytorch.tensor_type() if pytorch.pools() else None
    return {
        storage.address for each in (instances(kind) if kind else ()) if (storage := pytorch.storage_of(each))
    }


def tensor_holders(
    crash: BaseException | None = None, *, leave_out: Collection[int] = ()
) -> list[TensorHolder]:
    """The largest first. `leave_out` has the addresses of memory that does not count."""
    if (kind := pytorch.tensor_type()) is None:
        return []
    # A tensor may be only a view of tracked memory, which it has through DLPack.
    tracked = {each.address for each in ledger.allocations()}.union(leave_out)

    def storage_of(tensor: Any) -> pytorch.Storage | None:
        storage = pytorch.storage_of(tensor)
        return None if storage is None or storage.address in tracked else storage

    with without_collector():
        search = HeapSearch(dict.fromkeys(family(kind), storage_of), _SECONDS)
        search.run(None, crash, only_users=True)
        groups: defaultdict[tuple[Root, str], list[tuple[Any, list[Any]]]] = defaultdict(list)
        for storage, tensor in search.found.items():
            if not search.out_of_time(_SECONDS) and (path := search.path(tensor)):
                groups[search.roots[id(path[0])][0], storage.device_id].append((storage, path))
        found = [_holder(root, device, members) for (root, device), members in groups.items()]
    return sorted(found, key=lambda each: -each.nbytes)


def _holder(root: Root, device: str, members: list[tuple[Any, list[Any]]]) -> TensorHolder:
    storage, path = members[-1]
    tensors = [each[-1] for _, each in members]
    return TensorHolder(
        name=as_seen(root),
        example=expression(root.name, path),
        advice=next((each.advice for each in remarks(root.name, path, storage.nbytes)), ""),
        device=device,
        tensor_count=len(members),
        nbytes=sum(each.nbytes for each, _ in members),
        has_graphs=any(each.grad_fn is not None for each in tensors),
        is_model=2 * sum(map(pytorch.is_parameter, tensors)) >= len(tensors),
        line=_line_that_adds_to(root),
    )


def _line_that_adds_to(root: Root) -> Line | None:
    name = re.escape(root.name.rpartition(".")[2])
    adding = re.compile(rf"^[^#]*\b{name}\b\S*?(\.(append|extend|insert|add|setdefault)\(| *\+=|\] *=[^=])")
    found = [number for number, text in enumerate(linecache.getlines(root.file), 1) if adding.search(text)]
    return (root.file, found[0], root.function or "<module>") if len(found) == 1 else None
