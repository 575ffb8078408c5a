"""Reading what `configure_optimizers` returns, and stepping an optimizer from the user's code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from fulmen.optim.schedulers import SchedulerConfig, check_scheduler, read_scheduler
from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.optimizers import needs_closure

if TYPE_CHECKING:
    from fulmen.loops.run import Run
    from fulmen.trainer import Trainer

_FORMS = (
    "Return an optimizer; a list of them; a list of optimizers and a list of schedulers; "
    '{"optimizer": ..., "lr_scheduler": ...}; or a list of such dicts.'
)


def read_configuration(returned: Any) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    if isinstance(returned, list | tuple) and len(returned) == 2 and isinstance(returned[0], list | tuple):
        optimizers, schedulers = returned
        schedulers = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
        configs = [read_scheduler(scheduler) for scheduler in schedulers]
    else:
        entries = returned if isinstance(returned, list | tuple) else [returned]
        pairs = [_read_dict(entry) if isinstance(entry, Mapping) else (entry, None) for entry in entries]
        optimizers = [optimizer for optimizer, _ in pairs]
        configs = [config for _, config in pairs if config is not None]
    for optimizer in optimizers or [None]:  # an empty list is refused too
        if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups", "state_dict")):
            raise ConfigurationError(
                f"configure_optimizers gave a {type(optimizer).__name__} as an optimizer. {_FORMS}"
            )
    known = [group for optimizer in optimizers for group in optimizer.param_groups]
    for config in configs:
        groups = getattr(getattr(config.scheduler, "optimizer", None), "param_groups", known)
        if not any(group is other for group in groups for other in known):
            raise ConfigurationError(
                f"The {type(config.scheduler).__name__} belongs to an optimizer that configure_optimizers does not "
                "return, so it would change nothing. Build it on one that is returned."
            )
    return list(optimizers), configs


def _read_dict(entry: Mapping[str, Any]) -> tuple[Any, SchedulerConfig | None]:
    for key in entry:
        if key == "frequency" and "lr_scheduler" not in entry:
            remedy = "Lightning 1.x took turns between optimizers with it. Set self.automatic_optimization = False."
        elif key in ("interval", "frequency", "strict", "name", "reduce_on_plateau"):
            remedy = f'It belongs one level down: "lr_scheduler": {{"scheduler": ..., "{key}": ...}}.'
        elif key not in ("optimizer", "lr_scheduler", "monitor"):
            remedy = suggest(key, ["optimizer", "lr_scheduler", "monitor"])
        else:
            continue
        raise ConfigurationError(f"configure_optimizers returned the key {key!r}, which would be ignored. {remedy}")
    scheduler = entry.get("lr_scheduler")
    return entry.get("optimizer"), None if scheduler is None else read_scheduler(scheduler, entry.get("monitor"))


def check_automatic(trainer: Trainer) -> None:
    """What must hold for optimizers and schedulers that the Trainer steps."""
    if len(trainer.optimizers) > 1:
        raise ConfigurationError(
            "Several optimizers need manual optimization. Set self.automatic_optimization = False, and step "
            "those that self.optimizers() returns in training_step."
        )
    if needs_closure(trainer.optimizers[0]):
        if trainer.accumulate_grad_batches > 1 or trainer.precision == "16-mixed":
            raise ConfigurationError(
                f"{type(trainer.optimizers[0]).__name__} evaluates the loss several times a step, so it works with "
                "neither accumulate_grad_batches nor precision='16-mixed'. Use a larger batch, or 'bf16-mixed'."
            )
        if trainer.skip_nonfinite:
            raise ConfigurationError(
                "skip_nonfinite cannot stop an optimizer that evaluates the loss itself. Leave it out."
            )
    for config in trainer.lr_scheduler_configs:
        check_scheduler(config, trainer.lightning_module)


def built_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The numbers that a fresh optimizer was given, as they were before a scheduler changed the rate."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    kept = ("lr", "weight_decay", "eps", "betas", "momentum")
    return [{key: each[key] for key in kept if isinstance(each.get(key), int | float | tuple)} for each in groups]


def prepare_gradients(run: Run, optimizer: Optimizer) -> None:
    """All that comes between the last backward pass and the step."""
    run.strategy.finish_gradients(optimizer)
    run.hooks.call("on_before_optimizer_step", optimizer)
    if run.clips:
        trainer = run.trainer
        run.module.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)


class TrackedOptimizer:
    """What `self.optimizers()` returns: the optimizer, with a `step` that goes through the strategy and is counted."""

    optimizer: Optimizer
    _run: Run

    def __init__(self, optimizer: Optimizer, run: Run) -> None:
        vars(self).update(optimizer=optimizer, _run=run)  # an assignment would go to the optimizer

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        run, loss = self._run, None

        def evaluate() -> Any:
            nonlocal loss
            loss = None if closure is None else closure()
            prepare_gradients(run, self.optimizer)
            return loss

        # Where the update may be skipped, the gradients must be known before the optimizer is called.
        if closure is None or run.strategy.scaler is not None or run.guard.skips:
            evaluate()
        else:
            options["closure"] = evaluate
        run.weights_moved = run.optimizer_step(self.optimizer, **options)
        if not run.module.automatic_optimization:
            run.progress.global_step += 1
        return loss

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """`module.toggled_optimizer(self)`. `sync_grad` is needless: the result is the same either way."""
        with self._run.module.toggled_optimizer(self.optimizer):
            yield

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance sees the optimizer
        return type(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def __eq__(self, other: object) -> bool:
        return unwrap(other) is self.optimizer

    def __hash__(self) -> int:
        return hash(self.optimizer)


def unwrap(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if type(optimizer) is TrackedOptimizer else optimizer
