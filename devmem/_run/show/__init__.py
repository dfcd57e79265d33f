"""Writes a `Report` as text or as a page."""
