"""What devmem has failed to see. A report lists it, and then gives no all-clear. It needs no NumPy."""

_MAX_GAPS = 10

gaps: list[str] = []


def note_gap(text: str) -> None:
    if text not in gaps and len(gaps) < _MAX_GAPS:
        gaps.append(text)
