"""Says who holds memory: a search of the heap, then the paths that it found, then their names."""
