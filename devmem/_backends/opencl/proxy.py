"""A class that passes for one of PyOpenCL's, whose constructors cannot be patched."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable


def class_proxy(real: type, construct: Callable[..., Any]) -> type:
    """Calling the result calls `construct`. Instances, subclasses and attributes are those of `real`."""

    class Proxy(type):
        def __new__(cls, name: str, bases: tuple[type, ...], names: dict[str, Any], **options: Any) -> Any:
            # A class statement with the proxy among its bases comes here.
            return type(real)(
                name, tuple(real if base is proxy else base for base in bases), names, **options
            )

        __call__ = staticmethod(construct)  # No frame comes between `construct` and its caller.

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return other is cls or issubclass(other, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __setattr__(cls, name: str, value: object) -> None:
            setattr(real, name, value)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    names = {
        "__module__": real.__module__,
        "__doc__": real.__doc__,
    }
    names |= {name: getattr(real, name) for name in ("__new__", "__init__")}  # Or `object` supplies them.
    proxy: type = type.__new__(Proxy, real.__name__, (), names)
    return proxy
