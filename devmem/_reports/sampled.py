"""Findings for memory that no hook sees. They name the lines that were running as it rose."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._core.units import format_bytes
from .._native.sites import describe
from .model import finding

if TYPE_CHECKING:
    from .._core.backend import Meter
    from .._diagnostics.rises import Loss
    from .model import Finding


def untracked_growth(losses: list[Loss], meter: Meter, device: str, is_whole_card: bool) -> Finding:
    if is_whole_card:
        caveat = "The figure is the whole card's, so another process may be the cause."
    elif meter.counts_host_memory:
        caveat = "On a CPU device that includes host arrays."
    else:
        caveat = "The figure is the driver's, for this process."
    return _growth(
        "untracked memory",
        losses,
        device,
        "It was not allocated through CuPy, PyOpenCL or devmem, so a library or the driver holds it. "
        + caveat,
        "Drop or free what that call makes. If the loss is inside the library, run each step in "
        "devmem.isolated() or in devmem.Workers(max_growth=...).",
    )


def tensor_growth(losses: list[Loss], device: str) -> Finding:
    return _growth(
        "the memory in PyTorch's tensors",
        losses,
        device,
        "The figure is PyTorch's own, and leaves out its cache.",
        "Keep .item() or .detach().cpu() of each result. A kept tensor also keeps its autograd graph.",
    )


def _growth(subject: str, losses: list[Loss], device: str, evidence: str, fix: str) -> Finding:
    overall = max(loss.last_level for loss in losses) - min(loss.first_level for loss in losses)
    nbytes = min(sum(loss.at_last_rise for loss in losses), overall)
    lines = [
        f"{subject} kept growing on {device}, by {format_bytes(nbytes)}, mostly during {_path(losses[0])}",
        evidence,
        fix,
        *[f"It also rose by {format_bytes(each.at_last_rise)} during {_path(each)}" for each in losses[1:4]],
    ]
    return finding("untracked_growth", lines, losses[0].calls[0].key, nbytes, device)


def _path(loss: Loss) -> str:
    return ", called from ".join(describe(*call.key) for call in loss.calls[:4])
