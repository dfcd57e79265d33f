"""Runs the OpenCL tests on five drivers: `make test-drivers`."""
