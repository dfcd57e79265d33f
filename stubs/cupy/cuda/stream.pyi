from typing import ClassVar

class Event:
    ptr: int
    def __init__(
        self, block: bool = False, disable_timing: bool = False, interprocess: bool = False
    ) -> None: ...
    @property
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...

class _BaseStream:
    ptr: int
    device_id: int
    def __init__(self, ptr: int, device_id: int) -> None: ...

class Stream(_BaseStream):
    null: ClassVar[Stream]
    ptds: ClassVar[Stream]
    def __init__(
        self, null: bool = False, non_blocking: bool = False, ptds: bool = False, priority: int | None = None
    ) -> None: ...

class ExternalStream(_BaseStream):
    def __init__(self, ptr: int, device_id: int = -1) -> None: ...

def get_current_stream(device_id: int = -1) -> Stream | ExternalStream: ...
