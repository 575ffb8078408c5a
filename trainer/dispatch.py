"""Calling a hook on the callbacks and the module. Only overridden hooks are called, so the others cost nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.overrides import is_overridden

from fulmen.callbacks.base import Callback
from fulmen.hooks import ModuleHooks
from fulmen.strategies.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.run import Run


def hook_names(base: type) -> list[str]:
    """The public methods that `base` and its parents within Fulmen define."""
    parents = [parent for parent in base.__mro__ if parent.__module__.startswith("fulmen.")]
    return [
        name for cls in parents for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_"
    ]


def overrides(instance: object, name: str, base: type) -> bool:
    """Whether `instance` has a hook `name` of its own."""
    if instance is None or not hasattr(base, name):
        return False
    try:
        return is_overridden(name, instance, base)
    except AttributeError:  # a callable object, which has no code to compare
        return True


def accepts(function: Callable[..., Any], count: int, *keywords: str) -> bool:
    """Whether `function` can be called with `count` positional arguments, and these by name."""
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def with_stage(hook: Callable[..., Any]) -> Callable[..., Any]:
    """`setup` and `teardown` get `stage` by name where they can, as in Lightning: it need not come first."""
    return (lambda stage: hook(stage=stage)) if accepts(hook, 0, "stage") else hook


STAGE_HOOKS = {"setup", "teardown"}
_EVENTS = {name for base in (Callback, ModuleHooks) for name in hook_names(base) if name.startswith("on_")}
_PER_LOADER = {
    f"on_{stage}_batch_{edge}": count
    for stage in ("validation", "test", "predict")
    for edge, count in (("start", 2), ("end", 3))
}


class Hooks:
    """For each event, the callbacks' hooks and then the module's."""

    def __init__(self, run: Run) -> None:
        self._metrics = run.metrics
        self.collect(run)

    def collect(self, run: Run) -> None:
        """Find out who listens to what."""
        self._listeners: dict[str, list[Callable[..., Any]]] = {}
        trainer, module = run.trainer, run.module
        self.callbacks = list(trainer.callbacks)
        for name in _EVENTS | STAGE_HOOKS:
            callbacks = [callback for callback in trainer.callbacks if overrides(callback, name, Callback)]
            hooks = [(callback, partial(getattr(callback, name), trainer, module)) for callback in callbacks]
            if overrides(module, name, ModuleHooks):
                hooks.append((None, getattr(module, name)))  # type: ignore[arg-type]
            self._listeners[name] = []
            for owner, hook in hooks:
                is_late = name == "on_train_epoch_end" and owner is not None and owner.runs_last
                fitted = with_stage(hook) if name in STAGE_HOOKS else _with_optional_loader_index(name, hook)
                timed = run.profiler.timed(f"{type(owner or module).__name__}.{name}", fitted)
                self._listeners.setdefault(f"{name} (last)" if is_late else name, []).append(timed)

    def __contains__(self, name: str) -> bool:
        return bool(self._listeners.get(name))

    def call(self, name: str, *args: Any) -> Any:
        """Call all who listen to `name`. Returns what the last of them returned."""
        listeners = self._listeners.get(name)
        if not listeners:
            return None
        metrics = self._metrics
        outer, metrics.hook = metrics.hook, name
        for listener in listeners:
            result = listener(*args)
        metrics.hook = outer
        return result


def _with_optional_loader_index(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    """`dataloader_idx` is passed when there are several loaders. A hook may leave it out, or insist on it."""
    count = _PER_LOADER.get(name)
    if count is None or (accepts(hook, count) and accepts(hook, count + 1)):
        return hook
    wanted = count if accepts(hook, count) else count + 1
    return lambda *args: hook(*(*args, 0)[:wanted])


def step_arguments(step: Callable[..., Any], several_loaders: bool) -> Callable[[tuple[Any, int, int]], Any]:
    """A function that picks, from `(batch, batch_idx, dataloader_idx)`, the arguments that `step` takes."""
    parameters = list(inspect.signature(step).parameters.values())
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    positions = [0] if names[1:2] == ["dataloader_idx"] or not (takes_any or names[1:]) else [0, 1]
    if several_loaders and not accepts(step, len(positions) + 1):
        raise ConfigurationError(
            f"There are several loaders, but {step.__name__} cannot tell them apart. Add `dataloader_idx=0` to it."
        )
    if several_loaders or not accepts(step, len(positions)):
        positions.append(2)
    return itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(1))
