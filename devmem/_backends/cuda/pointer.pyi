from cupy.cuda import BaseMemory, MemoryPointer

from ..._native.allocation import Allocation, Keepalive, Loan

class PoolMemory(BaseMemory):
    __slots__ = ("keepalive", "loan")
    keepalive: Keepalive | None
    loan: Loan

def pointer_to(allocation: Allocation, keepalive: Keepalive | None) -> MemoryPointer: ...
def lent_pointer(keepalive: Keepalive, offset: int) -> MemoryPointer: ...
