"""Fabric's members for Lightning's code, and what a Module gets in place of a Trainer when Fabric sets it up."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.hooks import ModuleHooks
from fulmen.module import Module
from fulmen.optim.proxy import unwrap
from fulmen.strategies.common.members import alias_of
from fulmen.strategies.common.user_code import overrides


class FabricMembers:
    accelerator = _accelerator = alias_of("strategy.accelerator")
    _precision = alias_of("strategy.precision_plugin")
    _strategy = alias_of("strategy")
    _loggers = alias_of("loggers")
    _callbacks = alias_of("callbacks")
    _launched = alias_of("_is_launched")

    def sharded_model(self: Any) -> AbstractContextManager[None]:
        return self.init_module()

    def _attach(self: Any, module: Module, optimizers: list[Optimizer]) -> None:
        if module._trainer is None or module._trainer._session is None:  # A running Trainer keeps its module.
            module.trainer = _FabricAsTrainer(self, optimizers)  # type: ignore[assignment]
        if not any(isinstance(known, _OwnHooks) and known.module is module for known in self.callbacks):
            self.callbacks.append(_OwnHooks(module))


class _OwnHooks:
    """`fabric.call` reaches the hooks that a module defines."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (hasattr(ModuleHooks, name) and not overrides(self.module, name, ModuleHooks)):
            raise AttributeError(name)
        return getattr(self.module, name)


class _FabricAsTrainer:
    """With it, `self.log`, `self.optimizers()`, `self.manual_backward` and their like go to the Fabric."""

    global_step = current_epoch = 0
    datamodule = gradient_clip_val = gradient_clip_algorithm = None
    lightning_module = SimpleNamespace(automatic_optimization=False)
    lr_scheduler_configs = ()

    def __init__(self, fabric: Any, optimizers: list[Optimizer]) -> None:
        self._fabric = fabric
        self._optimizers = list(map(unwrap, optimizers))

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers or self._fabric._models.optimizers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._fabric, name):
            raise AttributeError(f"Under Fabric, self.trainer has no {name}. Keep what you need in your own loop.")
        return getattr(self._fabric, name)

    @property
    def logger(self) -> Any:
        return next(iter(self._fabric.loggers), None)

    @property
    def _session(self) -> Any:
        """None once the Fabric has given the module back."""
        fabric = self._fabric
        if not fabric._models.root:
            return None
        return SimpleNamespace(
            is_placed=True,
            metrics=SimpleNamespace(log=self._log, hook=None),
            updater=SimpleNamespace(manual_step=self._step, manual_backward=fabric.backward),
        )

    def _log(self, name: str, value: Tensor | float, options: tuple[Any, ...], batch_size: Any) -> None:
        _, for_loggers, *_ = options
        if for_loggers is not False:
            self._fabric.log(name, value)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **options: Any) -> Any:
        return self._fabric._optimizer_step(optimizer, closure, **options)
