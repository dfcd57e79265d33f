"""Tracking's adapter for PyOpenCL, and for C libraries that use OpenCL."""
