"""The format of a saved snapshot. The command line needs only this, and starts sooner without the classes."""

FORMAT = 1
FIGURES = (
    "live_bytes", "live_count", "retained_bytes", "cached_bytes", "reserved_bytes", "peak_bytes",
    "external_bytes", "leaked_count", "driver_allocs", "context_count", "pinned_bytes", "library_bytes",
    "library_cached_bytes", "spilled_bytes",
)  # fmt: skip
