from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import disjoint_base

_Method = TypeVar("_Method", bound=Callable[..., Any])

@disjoint_base
class PendingExit:
    on_exit: Callable[[Any, Any, Any], object] | None
    value: object
    def enter(self, manager: Any) -> None: ...
    def run(self, kind: object, error: object, traceback: object) -> bool: ...

def finishing(method: _Method) -> _Method: ...
def call_in_main_thread(function: Callable[[], object]) -> None: ...
