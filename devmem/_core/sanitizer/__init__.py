"""Finds a kernel's bad writes by what they leave behind.

Each block gets guard bytes before and after its data, which hold a known pattern. A freed block is filled
with that pattern and waits in a quarantine before it is used again. A byte that has changed is a bad write.

The sanitizer fills and reads on a queue of its own, and only once the program's work on a block is done.
So it never races with the program, whichever queues that uses.
"""
