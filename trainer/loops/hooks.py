"""Calling a hook on the callbacks and the module. Only overridden hooks are called, so the others cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from fulmen.callbacks.base import Callback
from fulmen.checks.signatures import STAGE_HOOKS, hook_names, with_stage
from fulmen.hooks import ModuleHooks
from fulmen.loops.profiler import Timing
from fulmen.metrics.recorder import Metrics
from fulmen.strategies.common.user_code import accepts, call_in_any_form, is_user_code, is_wrapped_by_user, overrides

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_EVENTS = {name for base in (Callback, ModuleHooks) for name in hook_names(base) if name.startswith("on_")}
#: The hooks that may take `dataloader_idx`, and the number of arguments that come before it.
_PER_LOADER = {
    f"on_{stage}_batch_{edge}": count
    for stage in ("validation", "test", "predict")
    for edge, count in (("start", 2), ("end", 3))
}
#: The hooks of a training batch: before its forward pass, between that and its optimizer step, and from there on.
_BEFORE_FORWARD = {
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    "on_train_batch_start",
}
_INSIDE_UPDATE = {
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping"),
}
_END_OF_UPDATE = {"optimizer_step", "on_after_optimizer_step", "lr_scheduler_step"}
_PER_BATCH = _BEFORE_FORWARD | _INSIDE_UPDATE | _END_OF_UPDATE | {"on_train_batch_end"}


class Hooks:
    """For each event, the callbacks' hooks and then the module's."""

    def __init__(self, trainer: Trainer, metrics: Metrics, profiler: Timing) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._metrics = metrics
        self._profiler = profiler
        self._callbacks: list[Callback] = []
        self._assigned: list[dict[str, Any]] = []
        self._callbacks_with_log: list[Callback] = []
        #: An event that nobody listens to is no key.
        self.listeners: dict[str, list[Callable[..., Any]]] = {}
        #: The events at which the user's code runs, and may write to weights.
        self._watched_events: set[str] = set()
        self.backward = profiler.timed("backward", self._module.backward)
        #: None unless the loop is to clip.
        self.clip_gradients: Callable[[Optimizer], None] | None = None
        #: A hook expects the gradients to be cleared after the forward pass, as in Lightning.
        self.clears_late = False
        #: On some rank the user's hooks may write to weights at these points of every training batch.
        self.may_write_before_forward = False
        self.may_write_after_forward = False
        self.may_write_inside_update = False
        self.runs_user_code_in_update = False
        self.may_read_gradients = False
        self.collect()

    def call(self, name: str, *args: Any) -> Any:
        """Call all who listen to `name`. Returns what the last of them returned."""
        listeners = self.listeners.get(name)
        if listeners is None:
            return None
        replicas = self._trainer.strategy.weight_replicas if name in self._watched_events else None
        if replicas is not None:
            replicas.begin_hook(is_rare=name not in _PER_BATCH)
        metrics = self._metrics
        outer, metrics.hook = metrics.hook, name  # as `in_hook` does, at a third of the cost
        try:
            for listener in listeners:
                result = listener(*args)
        finally:
            metrics.hook = outer
        if replicas is not None:
            replicas.end_hook()
        return result

    def collect(self) -> None:
        """Find out who listens to what."""
        trainer, module = self._trainer, self._module
        self._callbacks = list(trainer.callbacks)
        self._assigned = self._assigned_hooks()
        self.listeners = {}
        for name in _EVENTS | STAGE_HOOKS:
            for callback in trainer.callbacks:
                if overrides(callback, name, Callback):
                    is_late = name in ("on_train_batch_end", "on_train_epoch_end") and callback.runs_last
                    listener = self._listener(callback, name, partial(getattr(callback, name), trainer, module))
                    self.listeners.setdefault(f"{name} (last)" if is_late else name, []).append(listener)
            if overrides(module, name, ModuleHooks):
                self.listeners.setdefault(name, []).append(self._listener(module, name, getattr(module, name)))
        # A checkpoint must hold what the module's hook does, such as the update of a teacher.
        if late := self.listeners.pop("on_train_batch_end (last)", None):
            self.listeners.setdefault("on_train_batch_end", []).extend(late)
        events = self.listeners.keys() - _PER_LOADER.keys() - {"on_exception"}  # Evaluation's count as its steps.
        self._watched_events = {name for name in events if self.is_written_by_user(name.removesuffix(" (last)"))}

    def refresh_from_trainer(self) -> None:
        """Take up what hooks have changed on the Trainer. This is done around an epoch's start, not at every step."""
        trainer, module = self._trainer, self._module
        if self._callbacks != trainer.callbacks or self._assigned != self._assigned_hooks():
            self.collect()
            self.attach_log()
        clips = trainer.gradient_clip_val or overrides(module, "configure_gradient_clipping", ModuleHooks)
        self.clip_gradients = self._clip_gradients if clips and module.automatic_optimization else None
        has_zero_grad = overrides(module, "optimizer_zero_grad", ModuleHooks)
        self.clears_late = has_zero_grad or "on_before_zero_grad" in self.listeners

    def agree_on_writers(self) -> None:
        """Every rank must call this, since one may have a callback that the others lack."""
        groups = _BEFORE_FORWARD, _INSIDE_UPDATE, _END_OF_UPDATE, ["on_train_batch_end"]
        local = [any(map(self.is_written_by_user, names)) for names in groups]
        local[-1] |= any(getattr(callback, "may_stop_after_any_batch", False) for callback in self._trainer.callbacks)
        local.append(any(is_user_code(type(config.scheduler)) for config in self._trainer.lr_scheduler_configs))
        by_rank = self._trainer.strategy.mesh.world.gather(local, "the start of an epoch")
        before, inside, at_end, after, in_scheduler = map(any, zip(*by_rank, strict=True))
        self.may_write_before_forward = before
        self.may_write_inside_update = inside
        self.runs_user_code_in_update = inside or at_end
        self.may_write_after_forward = inside or at_end or after  # A batch need not end an update.
        self.may_read_gradients = before or self.may_write_after_forward or in_scheduler

    def announce_writes(self) -> None:
        """At the end of a training batch. After a user's `on_train_batch_end`, `call` has done it."""
        if "on_train_batch_end" not in self._watched_events:
            self._trainer.strategy.weight_replicas.announce_writes()

    def is_written_by_user(self, name: str) -> bool:
        if any(name in callback.writes_weights_in for callback in self._trainer.callbacks):
            return True
        hooks = (getattr(owner, name, None) for owner in (*self._trainer.callbacks, self._module))
        return any(hook is not None and (is_user_code(hook) or is_wrapped_by_user(hook)) for hook in hooks)

    def attach_log(self) -> None:
        """Let the callbacks call `self.log`."""
        for callback in self._trainer.callbacks:
            callback.log = self._module.log
            callback.log_dict = self._module.log_dict
        self._callbacks_with_log += self._trainer.callbacks

    def detach_log(self) -> None:
        """Without this, a copy of a callback would copy the module too."""
        for callback in self._callbacks_with_log:
            for method in ("log", "log_dict"):
                vars(callback).pop(method, None)

    def _assigned_hooks(self) -> list[dict[str, Any]]:
        """The hooks that have been set on the objects themselves, which may happen at any time."""
        attributes = map(vars, (*self._trainer.callbacks, self._module))
        return [{name: values[name] for name in _EVENTS & values.keys()} for values in attributes]

    def _listener(self, owner: object, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        adapted = with_stage(hook) if name in STAGE_HOOKS else _with_optional_loader_index(name, hook)
        return self._profiler.timed(f"{type(owner).__name__}.{name}", adapted)

    def _clip_gradients(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        call_in_any_form(
            self._module.configure_gradient_clipping,
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )


def _with_optional_loader_index(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    """`dataloader_idx` is passed when there are several loaders. A hook may leave it out, or insist on it."""
    count = _PER_LOADER.get(name)
    if count is None or (accepts(hook, count) and accepts(hook, count + 1)):
        return hook
    wanted = count if accepts(hook, count) else count + 1
    return lambda *args: hook(*(*args, 0)[:wanted])
