"""Gathers a `Record` inside the watched program. It judges nothing, and keeps its errors to itself."""
