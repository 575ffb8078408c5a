"""From a loss to new weights: weighing, backward, finishing the gradients, clipping and the optimizer's step."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.optim.accumulation import Accumulation
from fulmen.optim.closures import ReplayingClosure, evaluates_closure_first, insists_on_closure
from fulmen.optim.nonfinite import NonFiniteGuard
from fulmen.optim.weighing import MicroBatch, Weigher, lacks_some_losses
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common.optimizers import JointOptimizer
from fulmen.strategies.engine.gradients import gradient_state, load_gradient_state
from fulmen.strategies.engine.scaler import Moved


class UpdateHooks(Protocol):
    """The user's code that runs during an update."""

    @property
    def listeners(self) -> Container[str]:
        """The names of the hooks that someone has overridden."""

    @property
    def clip_gradients(self) -> Callable[[Optimizer], object] | None:
        """What clips the gradients before each step, if anything does."""

    @property
    def may_write_inside_update(self) -> bool:
        """Whether, on any rank, a hook between the forward pass and the step may write to weights."""

    @property
    def may_read_gradients(self) -> bool:
        """Whether, on any rank, the user's code runs in a batch outside its `training_step`."""

    @property
    def runs_user_code_in_update(self) -> bool:
        """Whether it does so between the forward pass and `on_train_batch_end`."""

    @property
    def backward(self) -> Callable[..., None]:
        """Takes a loss and the arguments of `Tensor.backward`, and runs the backward pass."""

    def call(self, name: str, *args: Any) -> Any: ...


class NoHooks:
    """For a loop that the user writes."""

    listeners = ()
    clip_gradients = None
    may_write_inside_update = may_read_gradients = runs_user_code_in_update = False

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)

    def call(self, name: str, *args: Any) -> None:
        """Nobody listens."""


@contextmanager
def filler_flag(strategy: Strategy, is_filler: bool) -> Iterator[None]:
    """Inside, `strategy.is_filler_batch` has this value.

    While it is true, `strategy.reduce` leaves this rank out. A user's strategy may reduce gradients or state with
    that method, and there every rank counts. So whatever the user's step can call clears the flag first.
    """
    outer = strategy.is_filler_batch
    strategy.is_filler_batch = is_filler
    try:
        yield
    finally:
        strategy.is_filler_batch = outer


class Updater:
    """Calls the strategy's methods and the hooks of an update in their order. Every rank must make the same calls.

    - Automatic optimization calls `backward` for each micro-batch, and then `step`.
    - Manual optimization calls `manual_backward` and `manual_step`, from the user's step.
    - Fabric calls `weighted_backward` and `step_with_closure`, from the user's loop.

    It counts the updates in `progress`. `timed(name, function)` may wrap the optimizer's step for a profiler.
    """

    def __init__(
        self,
        strategy: Strategy,
        hooks: UpdateHooks | None = None,
        guard: NonFiniteGuard | None = None,
        progress: Progress | None = None,
        timed: Callable[[str, Callable[..., Moved]], Callable[..., Moved]] | None = None,
    ) -> None:
        self.strategy = strategy
        self.hooks: UpdateHooks = NoHooks() if hooks is None else hooks
        self.guard = guard
        self.progress = Progress() if progress is None else progress
        self.accumulation = Accumulation()
        self.weigher = Weigher(strategy)
        #: The last step was not skipped.
        self.weights_moved: Moved = True
        #: Under manual optimization, the last batch stepped no optimizer.
        self.has_unused_gradients = False
        #: The accumulated gradients have been reduced ahead of their update, and none were added since.
        self._is_reduced_early = False
        #: What this rank's loss weighed in the last backward pass.
        self._loss_weight = 1.0
        self._manual_weight = 1.0
        self._steps_before_batch = 0
        self._evaluates_first: dict[type, bool] = {}
        self._strategy_step = strategy.optimizer_step
        if timed is not None:
            self._strategy_step = timed("optimizer step", strategy.optimizer_step)

    # Automatic optimization. The loop calls these outside the user's step, where the filler flag is clear.

    def backward(self, loss: Tensor | None, batch: MicroBatch) -> None:
        """Add the gradient of one of an update's micro-batches. `loss` is None if this rank has none."""
        strategy, hooks, accumulation = self.strategy, self.hooks, self.accumulation
        is_partial = batch.communicates and lacks_some_losses(strategy, loss, "a training step")
        may_defer = not (is_partial or hooks.runs_user_code_in_update)
        self._loss_weight = batch.weight
        if self.guard is not None and batch.weight and loss is not None:
            self.guard.record_loss(loss, batch.weight)
        if not self.weigher.begin(batch, accumulation, may_defer, hooks.may_read_gradients):
            return
        if "on_before_backward" in hooks.listeners and batch.weight and loss is not None:
            hooks.call("on_before_backward", loss / batch.planned)
        self._is_reduced_early = False
        # The strategy averages over the ranks, so each rank's share is multiplied by their number.
        scale = batch.weight * strategy.mesh.data.size / accumulation.divisor
        strategy.backward(loss, scale, hooks.backward, batch.is_last and not is_partial)
        if is_partial and batch.is_last:  # If a layer does need every rank, they now wait where that can be seen.
            lacks_some_losses(strategy, loss, "the end of a backward pass, for which a training_step returned None")
            strategy.backward(None, 0.0, hooks.backward, last=True)
        self.weigher.end(batch, accumulation)
        strategy.weight_replicas.merge_announced()  # Not earlier: the backward pass needs this rank's own values.
        if "on_after_backward" in hooks.listeners and accumulation.weight:
            hooks.call("on_after_backward")

    def step(self, optimizer: Optimizer) -> Moved:
        """Unscale, clip and step, and count the update. Returns whether the weights moved."""
        self._prepare_gradients(optimizer)
        self.weights_moved = self.accumulation.weight > 0 and self._step_unless_skipped(optimizer)
        return self.end_update()

    def end_update(self) -> Moved:
        """Count the update and begin the next one. Returns whether the weights moved."""
        self.accumulation = Accumulation()
        self.progress.global_step += 1
        self.progress.logger_step += 1
        return self.weights_moved

    def begin_closure_update(self) -> Callable[[], None]:
        """Before an update whose last micro-batch may run several times. Returns what takes such a run back."""
        before = replace(self.accumulation)
        self.weights_moved = True  # The module may step the bare optimizer, which reports nothing.

        def rewind() -> None:
            self.accumulation = replace(before)

        return rewind

    # Manual optimization

    def begin_manual_batch(self, weight: float) -> None:
        """Tell the strategy what this rank's batch weighs in the backward passes that follow."""
        self._steps_before_batch = self.progress.global_step
        self._manual_weight = weight
        self.strategy.exchange(weight)
        self.strategy.weight_replicas.merge_announced()

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """A backward pass from inside the user's step, with the arguments of `Tensor.backward`."""
        if self.guard is not None and not self.strategy.is_filler_batch:
            self.guard.record_loss(loss, self._manual_weight)
        with filler_flag(self.strategy, False):
            self.hooks.call("on_before_backward", loss)
            self.strategy.weight_replicas.announce_writes()
            self.strategy.manual_backward(loss, lambda scaled: self.hooks.backward(scaled, *args, **kwargs))
            self.hooks.call("on_after_backward")

    def manual_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """`step_with_closure`, counted in `global_step`."""
        loss = self.step_with_closure(optimizer, closure, **options)
        # Lightning counts in `_on_after_step`, which a step may replace to leave an optimizer out for that batch.
        self.progress.global_step += "_on_after_step" not in vars(optimizer)
        return loss

    def end_manual_batch(self) -> None:
        for optimizer in self.strategy.optimizers:
            vars(optimizer).pop("_on_after_step", None)
        self.progress.logger_step += 1
        self.has_unused_gradients = self.progress.global_step == self._steps_before_batch

    # For the user's code: a step, a hook, or a loop under Fabric

    def weighted_backward(self, loss: Tensor, weight: float, last: bool, *args: Any, **kwargs: Any) -> None:
        """Add the gradient of the weighted mean of the ranks' losses. Unless it is the `last`, it may stay local."""
        strategy = self.strategy
        self._loss_weight = weight
        with filler_flag(strategy, False):
            total = sum(number for (number,) in strategy.mesh.data.gather_numbers([weight], "fabric.backward"))
            # The weight goes into the loss, so that gradients which wait for a later reduction have it already.
            strategy.exchange(1.0)
            if not total:
                return
            scale = weight * strategy.mesh.data.size / total
            is_mixed = strategy.precision.autocast_dtype is not None
            with torch.autocast(strategy.device.type, enabled=False) if is_mixed else nullcontext():
                strategy.backward(loss, scale, lambda scaled: self.hooks.backward(scaled, *args, **kwargs), last)

    def step_with_closure(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """What `optimizer.step(closure)` does on a proxy. Returns the closure's loss, and sets `weights_moved`."""
        strategy, is_filler = self.strategy, self.strategy.is_filler_batch
        loss = None

        def evaluate() -> Any:
            nonlocal loss
            if closure is not None:
                with filler_flag(strategy, is_filler), torch.enable_grad():  # An optimizer's step may have it off.
                    loss = closure()
            self._prepare_gradients(optimizer)
            return loss

        # Where the update may be skipped, the gradients must be known before the optimizer is called.
        may_skip = strategy.scaler is not None or (self.guard is not None and self.guard.may_skip)
        with filler_flag(strategy, False):
            if closure is None or may_skip or type(optimizer) is JointOptimizer:
                evaluate()
                if insists_on_closure(optimizer):
                    options["closure"] = ReplayingClosure(evaluate, loss, optimizer)
            elif self._evaluates_closure_first(optimizer):
                options["closure"] = ReplayingClosure(evaluate, evaluate(), optimizer)
            else:
                options["closure"] = evaluate
            self.weights_moved = self._step_unless_skipped(optimizer, **options)
        return loss

    def shared_loss(self, loss: Tensor | float | None) -> Tensor | None:
        """The mean of the ranks' losses, weighted as in the last backward pass. None if they all weigh nothing.

        A closure returns this: a line search must see the same loss on every rank, or they would take different steps.
        """
        local = None
        if loss is not None and self._loss_weight:
            local = torch.as_tensor(loss).detach(), self._loss_weight
        weighted = [pair for pair in self.strategy.mesh.data.gather(local, "a closure") if pair is not None]
        if not weighted:
            return None
        total = sum(weight for _, weight in weighted)
        terms = [rank_loss.to(self.strategy.device) * (weight / total) for rank_loss, weight in weighted]
        return sum(terms[1:], terms[0])

    def sync_buffers(self) -> None:
        with filler_flag(self.strategy, False):
            self.strategy.sync_buffers()

    # The parts of a step

    def _prepare_gradients(self, optimizer: Optimizer) -> None:
        """All that comes between the last backward pass and the step."""
        hooks, replicas = self.hooks, self.strategy.weight_replicas
        if self.strategy.manual:
            replicas.announce_writes()
        self.strategy.finish_gradients(optimizer)
        replicas.merge_announced()
        if "on_before_optimizer_step" in hooks.listeners:
            hooks.call("on_before_optimizer_step", optimizer)
        if hooks.clip_gradients is not None:
            hooks.clip_gradients(optimizer)
        if hooks.may_write_inside_update:
            self.strategy.sync_weights()

    def _step_unless_skipped(self, optimizer: Optimizer, **options: Any) -> Moved:
        """Returns whether the weights moved."""
        if self.guard is not None and self.guard.must_skip(optimizer):
            return False
        replicas = self.strategy.weight_replicas
        replicas.begin_update()
        try:
            stepped = self._strategy_step(optimizer, **options)
        finally:  # A loop under Fabric may catch the error and go on.
            replicas.end_update()
        # With a closure, it may be known only now whether any batch weighed something.
        moved = (self.accumulation.weight > 0 or self.strategy.manual) and stepped
        if "on_after_optimizer_step" in self.hooks.listeners and moved:
            self.hooks.call("on_after_optimizer_step", optimizer)
        return moved

    def _evaluates_closure_first(self, optimizer: Optimizer) -> bool:
        kind = type(optimizer)
        if kind not in self._evaluates_first:  # Finding out reads a signature, which is too slow for every step.
            self._evaluates_first[kind] = evaluates_closure_first(optimizer, self.strategy)
        return self._evaluates_first[kind]

    # An unfinished update

    @property
    def has_pending_gradients(self) -> bool:
        """Gradients have accumulated that no step has used yet."""
        return self.accumulation.micro_batches > 0 or self.has_unused_gradients

    def reduce_pending_gradients(self) -> None:
        """Reduce the gradients that are still local, as a checkpoint holds them."""
        if self.accumulation.weight and self.strategy.mesh.data.size > 1 and not self._is_reduced_early:
            self._is_reduced_early = True
            with torch.enable_grad():  # The hook that saves may have turned gradients off.
                self.strategy.backward(None, 0.0, self.hooks.backward, last=True)

    def discard_pending_gradients(self) -> None:
        """Forget the unfinished update, so that no later checkpoint holds it."""
        self.accumulation = Accumulation()
        self.has_unused_gradients = False

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, the weight that is expected next, and under "window" the unfinished update, if any."""
        strategy = self.strategy
        state: dict[str, Any] = {"scaler": strategy.scaler and strategy.scaler.state_dict(), "window": None}
        state["forecast"] = self.weigher.state_dict()
        if self.has_pending_gradients:
            self.reduce_pending_gradients()
            state["window"] = {
                "batches": self.accumulation.micro_batches * strategy.mesh.data.size,
                "weight": self.accumulation.weight,
                "divisor": self.accumulation.divisor,
                "scale": float(strategy.gradient_scale),
                "gradients": gradient_state(strategy),
            }
            if self.guard is not None and (loss := self.guard.unfinished_loss()):
                state["window"]["loss"] = loss
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Any key may be missing. The parameters that the saved run trained must require gradients already."""
        strategy = self.strategy
        if strategy.scaler is not None and state.get("scaler"):
            strategy.scaler.load_state_dict(state["scaler"])
        self.weigher.load_state_dict(state.get("forecast", {}))
        if pending := state.get("window"):
            micro_batches = math.ceil(pending["batches"] / strategy.mesh.data.size)
            self.accumulation = Accumulation(micro_batches, pending["weight"], pending["divisor"])
            self.has_unused_gradients = strategy.manual
            self._is_reduced_early = True
            if self.guard is not None and "loss" in pending:
                self.guard.resume_loss(*pending["loss"])
            strategy.track_parameters()  # The resume may have unfrozen layers.
            load_gradient_state(strategy, pending["gradients"], pending["scale"])


def clip_gradients(strategy: Strategy, optimizer: Optimizer, limit: float, algorithm: str) -> Tensor | None:
    """Reduce and unscale the gradients, and clip them by "value" or by the global "norm", which is returned."""
    with filler_flag(strategy, False):
        strategy.finish_gradients(optimizer)
        return strategy.clip_gradients(optimizer, limit, algorithm)
