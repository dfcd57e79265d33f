"""PyTorch as a neighbour on the card: its cache, its current stream and its tensors.

It counts only once the program has started it on CUDA. devmem never imports it, and makes only public calls.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from .._core.backend import DeviceInfo, LibraryPool
from .._core.ledger import Account, ledger
from .meters import nvidia_meter

NAME = "PyTorch"
_HOW_TO_EMPTY = "torch.cuda.empty_cache()"


def _started() -> Any:
    """The `torch` module, if it has begun to use an NVIDIA card."""
    torch = sys.modules.get("torch")
    try:
        return torch if torch and torch.cuda.is_initialized() and not torch.version.hip else None
    except AttributeError:  # It is half imported, or another module has that name.
        return None


class Usage(NamedTuple):
    """PyTorch's own figures for one device."""

    in_use: int = 0
    cached: int = 0
    tensor_count: int = 0
    allocations: int = 0  # So far.


def _usage(torch: Any, index: int) -> Usage:
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError:  # A pluggable allocator keeps no statistics. Its memory counts as untracked.
        return Usage()
    in_use, counts = stats["allocated_bytes"]["all"]["current"], stats["allocation"]["all"]
    cached = stats["reserved_bytes"]["all"]["current"] - in_use
    return Usage(in_use, cached, counts["current"], counts["allocated"])


@functools.cache
def _account(torch: Any, index: int) -> Account:
    card = torch.cuda.get_device_properties(index)
    info = DeviceInfo(f"cuda:{index}", card.name, card.total_memory, card.total_memory)
    if not hasattr(card, "pci_bus_id"):  # Older releases do not tell where the card sits.
        return ledger.account(info, None)
    return ledger.account(info, nvidia_meter(card.pci_domain_id, card.pci_bus_id, card.pci_device_id))


def usage() -> dict[str, Usage]:
    """By the id of each device on which PyTorch has allocated."""
    torch = _started()
    found = {index: _usage(torch, index) for index in range(torch.cuda.device_count())} if torch else {}
    return {_account(torch, index).id: each for index, each in found.items() if any(each)}


def pools() -> list[LibraryPool]:
    return [
        LibraryPool(NAME, device, each.in_use, each.cached, _HOW_TO_EMPTY)
        for device, each in usage().items()
        if each.in_use or each.cached
    ]


def tensor_type() -> type | None:
    """Also before PyTorch has started CUDA, as a tensor from DLPack does not start it."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind if isinstance(kind, type) else None


class Storage(NamedTuple):
    """The device memory under a tensor."""

    address: int
    nbytes: int
    device_id: str


def storage_of(tensor: Any) -> Storage | None:
    # Through the base class, so that no code of a subclass runs.
    base = sys.modules["torch"].Tensor
    try:
        storage = base.untyped_storage(tensor)
        device = storage.device
        found = Storage(storage.data_ptr(), storage.nbytes(), f"cuda:{device.index}")
    except RuntimeError:  # It is sparse, or a wrapper.
        return None
    return found if device.type == "cuda" and found.nbytes else None


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.Parameter)


def empty_cache() -> int:
    """Returns the bytes given back, on all devices."""
    torch = _started()
    if torch is None:
        return 0
    before = [_usage(torch, index).cached for index in range(torch.cuda.device_count())]
    if not any(before):
        return 0
    # The call empties every device's cache. It may also make a context on the current one.
    with torch.cuda.device(before.index(max(before))):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()
    return max(sum(was - _usage(torch, index).cached for index, was in enumerate(before)), 0)


class CurrentStream(NamedTuple):
    address: int
    is_permanent: bool


def current_stream(index: int) -> CurrentStream | None:
    if (torch := _started()) is None:
        return None
    stream = torch.cuda.current_stream(index)
    # PyTorch never destroys the streams that it makes. For one that it only wraps, the id is the address.
    return CurrentStream(stream.cuda_stream, stream.stream_id != stream.cuda_stream)


def capturing_stream(index: int) -> int | None:
    """The address of the current stream, if that is on this device and is capturing a graph."""
    torch = _started()
    if torch is None or torch.cuda.current_device() != index or not torch.cuda.is_current_stream_capturing():
        return None
    return int(torch.cuda.current_stream(index).cuda_stream)


def as_dense(value: object) -> tuple[Any, np.dtype[Any]] | None:
    """For a tensor: one whose bytes are its values in C order, and its dtype. None for anything else."""
    torch = _started()
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    try:
        dtype = np.dtype(str(value.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"NumPy has no dtype for {value.dtype}. Convert the tensor, or view() it.") from None
    return value.detach().resolve_conj().resolve_neg().contiguous(), dtype
