"""Lightning's tables of strategies and accelerators by name, to which libraries add theirs when they are imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fulmen.compat.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.registry import STRATEGIES


class Registry:
    """A view of `builders`, which holds for each name a function without arguments."""

    def __init__(self, builders: dict[str, Callable[[], Any]]) -> None:
        self._builders = builders

    def register(
        self,
        name: str,
        builder: Callable[..., Any] | None = None,
        description: str | None = None,
        override: bool = False,
        **init_params: Any,
    ) -> Any:
        """Let `name` stand for `builder(**init_params)`. Without `builder` it is a decorator."""
        builder = builder or init_params.pop("strategy", None) or init_params.pop("accelerator", None)
        if builder is None:
            return partial(self.register, name, description=description, override=override, **init_params)
        if name in self and not override:
            raise ConfigurationError(f"The name {name!r} is taken. Choose another, or pass override=True.")
        self._builders[name] = partial(builder, **init_params)
        self._builders[name].__doc__ = description
        return builder

    def get(self, name: str, default: Any = None) -> Any:
        """A new object of the kind that `name` stands for."""
        if name not in self and default is not None:
            return default
        require_choice("name", name, self._builders)
        return self._builders[name]()

    def remove(self, name: str) -> None:
        del self._builders[name]

    def available_strategies(self) -> list[str]:
        return list(self._builders)

    keys = available_accelerators = available_strategies

    def __contains__(self, name: object) -> bool:
        return name in self._builders


#: A name that is registered here works in `Trainer(strategy=...)`.
STRATEGY_REGISTRY = Registry(STRATEGIES)
#: The Trainer does not look here. It refuses any name but those of Fulmen's own kinds of device.
ACCELERATOR_REGISTRY = Registry({kind.name(): kind for kind in (CPUAccelerator, CUDAAccelerator, MPSAccelerator)})
