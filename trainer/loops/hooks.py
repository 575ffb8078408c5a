"""Calling a hook on the callbacks and the module. Only overridden hooks are called, so the others cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.checks.signatures import STAGE_HOOKS, hook_names, with_stage
from fulmen.hooks import ModuleHooks
from fulmen.strategies.common.user_code import accepts, overrides

if TYPE_CHECKING:
    from fulmen.loops.run import Run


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
