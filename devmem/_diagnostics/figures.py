"""The names of a snapshot's figures, for the code that reads saved ones without loading NumPy."""

FORMAT = 1
FIGURES = (
    "live_bytes", "live_count", "retained_bytes", "cached_bytes", "reserved_bytes", "peak_bytes",
    "external_bytes", "leaked_count", "driver_allocs", "context_count", "pinned_bytes", "library_bytes",
    "library_cached_bytes",
)  # fmt: skip
