"""`devmem run`: from a running program to its report.

1. `agent/` starts inside each Python process of the run.
2. `collect/` watches that process, and saves what it sees as plain data, a `Record`.
3. `judge/` turns records into findings. It is pure, and runs outside the program.
4. `show/` writes the `Report` as text or as a page.

`supervisor.py` starts the program, and `folder.py` reads what its processes save.
"""
