"""Tracking's adapter for CuPy."""
