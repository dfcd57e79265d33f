"""Runs the tests on other versions of the libraries: `make test-versions`."""
