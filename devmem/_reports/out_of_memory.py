"""The finding for a failed allocation: the request, where the memory was, and the fix that suits."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING

from .._backends import pytorch
from .._core.origins import is_users_file
from .._core.units import format_bytes, plural
from .._diagnostics.growth import held_by_line
from .._diagnostics.library_pools import hooked_library
from .._native.sites import describe
from .model import finding

if TYPE_CHECKING:
    from .._diagnostics.tracking import Failure
    from .model import Finding

_DEVICE_LIBRARIES = ("cupy", "cupy_backends", "pyopencl", "devmem")


def out_of_memory(failures: list[Failure], error: BaseException | None) -> list[Finding]:
    if not failures and error is not None and _is_out_of_device_memory(error):
        return [_from_error(error)]
    return [_from_picture(each) for each in failures]


def _is_out_of_device_memory(error: BaseException) -> bool:
    kind = type(error)
    is_ours = kind.__module__.partition(".")[0] in _DEVICE_LIBRARIES
    return "OutOfMemory" in kind.__name__ or (is_ours and "Memory" in f"{kind.__name__} {error}")


def _from_error(error: BaseException) -> Finding:
    """An OpenCL driver may refuse only at a buffer's first use, and other libraries allocate unseen."""
    calls = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    place = next((call for call in reversed(calls) if is_users_file(call[0])), None)
    lines = [
        f"out of memory{f' at {describe(*place)}' if place else ''}: "
        f"{str(error).partition(chr(10))[0][:300]}",
        "devmem did not see the request itself. The lines below are what it saw held at that time.",
        "Free what the largest of them hold before this point, or work in smaller pieces.",
    ]
    if type(error).__module__.partition(".")[0] == "torch":
        lines.append("PyTorch cannot empty other libraries' caches. Call devmem.trim(), and try again.")
    return finding("out_of_memory", lines, place, 0, None)


def _from_picture(failure: Failure) -> Finding:
    account, device, asked = failure.account, failure.device, format_bytes(failure.nbytes)
    held = held_by_line(device).most_common(3)
    cached = device.cached_bytes + device.library_cached_bytes
    evidence = []
    for line, nbytes in held:
        name = failure.holders[line].name if line in failure.holders else ""
        evidence.append(f"{format_bytes(nbytes)} from {describe(*line)} was held{name and f' by {name}'}.")
    pinning = [
        f"{format_bytes(kept)} of {hooked_library(account)}'s cache could not go back, "
        f"as {format_bytes(own)} from {describe(*line)} lay inside it."
        for line, (own, kept) in list(failure.pinning.items())[:3]
    ]
    _, *detail = failure.detail.splitlines() or [""]
    pinning += [line.strip() for line in detail if "pinned" in line]
    untracked = device.untracked_bytes or 0
    tensors = failure.libraries.get(pytorch.NAME)
    if tensors is not None:
        evidence.insert(
            0 if sum(tensors) >= device._in_use() / 2 else len(evidence),
            f"PyTorch held {format_bytes(tensors.in_use)} and cached {format_bytes(tensors.cached)}.",
        )
    if failure.nbytes > min(account.capacity, account.largest_allocation):
        size = format_bytes(min(account.capacity, account.largest_allocation))
        evidence.insert(0, f"The request alone is more than the {size} that the device can give at once.")
        fix = "Check the shapes on that line, as broadcasting multiplies them. Or work on it in pieces."
    elif pinning and cached >= max(failure.nbytes, device._in_use()) / 2:
        evidence[:0], pinning = pinning[:1], pinning[1:]
        fix = "Allocate long-lived arrays before the large temporary ones, or copy them out and drop them."
    elif tensors is not None and sum(tensors) >= device._in_use() / 2:
        fix = "Keep fewer tensors on the device, and call torch.cuda.empty_cache() before this line."
    elif untracked > device._in_use() + cached and not (account.meter and account.meter.counts_host_memory):
        evidence.insert(0, f"{format_bytes(untracked)} was used by other libraries in this process.")
        fix = "Free what those libraries hold or cache, or run them in a process of their own."
    elif device._in_use() < failure.nbytes and not held:
        evidence.insert(
            0, "The program held nothing that devmem saw, so a limit or another process refused it."
        )
        fix = "See what else uses the device, raise the limit, or work on it in pieces."
    else:
        fix = "Keep less on the device: store results with .get(), drop arrays when done, or work in pieces."
    picture = f"{format_bytes(device._in_use())} of {format_bytes(account.capacity)} was held"
    picture += f", {format_bytes(cached)} cached" + f", {format_bytes(untracked)} untracked" * bool(untracked)
    if "limit" in failure.detail.partition("\n")[0]:
        picture = failure.detail.partition("\n")[0].rpartition(": ")[2].rstrip(".")
    times = f", {plural(failure.count, 'time')}" * (failure.count > 1)
    lines = [
        f"out of memory on {account.id}: {describe(*failure.line)} asked for {asked}{times}. {picture}.",
        *evidence[:1],
        fix,
        *evidence[1:],
        *pinning,
    ]
    return finding("out_of_memory", lines, failure.line, failure.nbytes, account.id)
