"""Tracks the memory that other libraries allocate by themselves."""
