"""Gathers a `Record` inside the watched program. It judges nothing, and no error of its own reaches the program."""
