"""A base for objects that take the place of the user's dataset or transform while a batch is read."""

from collections.abc import Callable
from typing import Any


class Proxy:
    """It behaves as `_target` does, `isinstance` included. A subclass sends one kind of call to `_function`."""

    __slots__ = ("_function", "_target")

    def __init__(self, target: Any, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_function", function)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self._target, self._function)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __len__(self) -> int:
        return len(self._target)

    def __getitem__(self, key: Any) -> Any:
        return self._target[key]
