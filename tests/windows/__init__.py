"""Runs the tests on Windows' Python under Wine: `make test-windows`."""
