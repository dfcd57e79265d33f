"""Tracks the memory that other libraries allocate by themselves.

`switch.py` puts each library's hooks in place. A hook counts a request, unless `decision.py` diverts or
refuses it.
"""
