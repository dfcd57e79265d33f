"""The two ways to cache memory: segments that are split, and buffers that stay whole."""
