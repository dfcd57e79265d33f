"""Runs the tests on other versions of the libraries, and on a second OpenCL driver: `make test-versions`."""
