"""The base of what `fabric.setup` returns: the user's object, with a few calls rerouted."""

from typing import Any, SupportsIndex


class Proxy:
    """Attributes, names and `isinstance` are the inner object's, and a copy or a pickle is one of that object."""

    _inner: Any

    def __init__(self, inner: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _inner=inner)  # An assignment would go to the inner object.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unwrap, (self._inner,)


def unwrap(value: Any) -> Any:
    return value._inner if issubclass(type(value), Proxy) else value
