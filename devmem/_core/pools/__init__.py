"""The policy of a pool. The mechanism is `NativePool`, which calls `policy.py` for every decision."""
