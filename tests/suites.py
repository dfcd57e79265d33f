"""The tests that every back end must pass. Each needs only the library of the back end that it runs on."""

CONTRACT = [
    *[f"tests/core/{part}" for part in ("buffers", "contexts", "ordering", "pools")],
    "tests/core/sanitizer/test_buffers.py",
    "tests/ownership/test_scopes.py",
    "tests/ownership/test_use.py",
    "tests/tracking/test_pooled_arrays.py",
    "tests/diagnostics/test_snapshots.py",
]
