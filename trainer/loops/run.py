"""What the loops work with during one call of fit, validate, test or predict."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from fulmen.checkpoints.saver import BackgroundSaver
from fulmen.checks.signatures import step_arguments
from fulmen.data.iterable import RankBatch
from fulmen.hooks import ModuleHooks
from fulmen.loops.data_sources import DataSources
from fulmen.loops.hooks import Hooks
from fulmen.loops.profiler import Profiler
from fulmen.metrics.recorder import Metrics
from fulmen.optim.accumulation import Accumulation
from fulmen.optim.config import built_settings, check_automatic, read_configuration
from fulmen.optim.nonfinite import NonFiniteGuard
from fulmen.optim.schedulers import SchedulerConfig
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common import rng
from fulmen.strategies.common.optimizers import needs_closure
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.common.user_code import overrides
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Run:
    """The loops are functions, and this is their shared state. `prepare_training` adds what only a fit needs."""

    def __init__(self, trainer: Trainer, loaders: dict[str, Any], compiler: Callable[..., Any] | None) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.strategy, self.progress = trainer.strategy, trainer.progress
        self.metrics = Metrics(self.module, self.strategy, self.progress, trainer.published)
        self.profiler = Profiler(trainer.profiler)
        self.hooks = Hooks(self)
        self.data = DataSources(trainer, loaders)
        self._compiler = compiler
        self._transfer = [self.data.hook(name) for name in _TRANSFER_HOOKS]
        self._transfers_plainly = not any(self._transfer) and self.strategy.precision.weight_dtype is None
        #: The module is on the strategy's device.
        self.is_placed = False
        self.is_resumed = False
        #: The round whose batch is at hand, between `enter_batch` and `leave_batch`.
        self.turn: RankBatch | None = None
        #: The callbacks that hold the module's `log`.
        self._borrowers: list[Any] = []

        # Training
        self.window = Accumulation()
        #: The schedulers that the loop steps: none under manual optimization.
        self.scheduled: list[SchedulerConfig] = []
        #: The last update was not skipped.
        self.weights_moved = True
        #: By `time.monotonic`: when training began, counting the time before a resume, and when it last validated.
        self.clock = self.validated_at = 0.0
        #: The optimizers are built and restored, and training has not ended.
        self.is_training = False
        self.saver: BackgroundSaver | None = None
        #: The signal that some rank has received, or 0.
        self.signal = 0

        # For an exact resume
        #: From a checkpoint, until training goes on.
        self.resumed_random_state: rng.RandomState | None = None
        #: Training's random state and layer modes, while a validation pass has its own.
        self.before_validation: tuple[rng.RandomState, dict[str, bool]] | None = None
        #: What the fit began with, so that a resume can tell the run's own changes from changes to the script.
        self.initial_switches: dict[str, bool] = {}
        self.initial_settings: list[Any] = []
        #: Each optimizer's number of parameter groups before `on_train_epoch_start`, which a resume repeats.
        self.groups_at_epoch_start: list[int] = []
        #: Under manual optimization, the last batch stepped no optimizer.
        self.has_unused_gradients = False
        #: `total_batches` when the open window's gradients were last reduced.
        self.reduced_at = -1

        self.backward = self.profiler.timed("backward", self.module.backward)
        self._optimizer_step = self.profiler.timed("optimizer step", self.strategy.optimizer_step)

    def prepare_training(self) -> None:
        """Build the optimizers, and settle once what would otherwise be asked at every step."""
        trainer, module = self.trainer, self.module
        returned = module.configure_optimizers()
        if returned is None:
            rank_zero_warn("configure_optimizers returned None, so no optimizer will change the weights.")
            returned = SGD([{"params": []}])
        trainer.optimizers, trainer.lr_scheduler_configs = read_configuration(returned)
        is_manual = not module.automatic_optimization
        if not is_manual:
            check_automatic(trainer)
        self.initial_settings = [built_settings(optimizer) for optimizer in trainer.optimizers]
        self.strategy.setup_optimizers(trainer.optimizers, is_manual)
        self.guard = NonFiniteGuard(self)
        if is_manual:
            self.backward = partial(self._noted_backward, self.backward)
        self.step = self.prepared_step("training_step")
        self.step_arguments = step_arguments(module.training_step, several_loaders=False)
        self.uses_closure = self._module_has("optimizer_step") or needs_closure(trainer.optimizers[0])
        #: That hook may return -1, so the ranks must ask each other before every step.
        self.may_skip_epoch = self._module_has("on_train_batch_start")
        syncs_statistics = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
        self.filler_vote = FillerVote(self.strategy.group, is_manual or syncs_statistics or self.strategy.needs_fillers)
        self.follow_settings()

    def follow_settings(self) -> None:
        """Take up what hooks have changed on the Trainer. This is done around an epoch's start, not at every step."""
        if self.hooks.callbacks != self.trainer.callbacks:
            self.collect_hooks()
        self.data.settle_validation()
        clips = bool(self.trainer.gradient_clip_val) or self._module_has("configure_gradient_clipping")
        self.clips = clips and self.module.automatic_optimization
        #: These hooks expect the gradients to be cleared after the forward pass, as in Lightning.
        self.clears_late = "on_before_zero_grad" in self.hooks or self._module_has("optimizer_zero_grad")

    def _module_has(self, hook: str) -> bool:
        return overrides(self.module, hook, ModuleHooks)

    def collect_hooks(self) -> None:
        self.hooks.collect(self)
        self.lend_log()

    def lend_log(self) -> None:
        """Let the callbacks call `self.log`."""
        for callback in self.trainer.callbacks:
            callback.log, callback.log_dict = self.module.log, self.module.log_dict
        self._borrowers += self.trainer.callbacks

    def close(self) -> None:
        self.data.close()
        for callback in self._borrowers:  # or a copy of a callback would drag the module along
            for method in ("log", "log_dict"):
                vars(callback).pop(method, None)

    def optimizer_step(self, optimizer: Optimizer, **options: Any) -> bool:
        """Step, and say whether the weights moved."""
        if self.guard.skips and self.guard.must_skip(optimizer):
            return False
        # With a closure, it is known only afterwards whether any batch weighed something.
        moved = self._optimizer_step(optimizer, **options) and (self.strategy.manual or self.window.weight > 0)
        if moved:
            self.hooks.call("on_after_optimizer_step", optimizer)
        return moved

    def _noted_backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self.trainer.is_filler_batch:
            self.guard.note(loss)
        backward(loss, *args, **kwargs)

    def prepared_step(self, name: str) -> Callable[..., Any]:
        """The module's step of this name, compiled and timed if that was asked for."""
        step = getattr(self.module, name)
        return self.profiler.timed(name, step if self._compiler is None else self._compiler(step))

    def enter_batch(self, turn: RankBatch, loader: int, number: int) -> None:
        """Put the round's batch on the device, and make it the one that `self.log` speaks of."""
        batch, device = turn.data, self.strategy.device
        if self._transfers_plainly or batch is None:
            batch = move_to_device(batch, device)
        else:
            before, transfer, after = self._transfer
            batch = self.strategy.precision.convert_batch(batch)
            batch = before(batch, loader) if before else batch
            batch = transfer(batch, device, loader) if transfer else move_to_device(batch, device)
            batch = after(batch, loader) if after else batch
        turn.data, self.turn = batch, turn
        self.metrics.enter_batch(batch, turn.size, number, turn.is_filler)

    def leave_batch(self) -> None:
        self.turn = None
        self.metrics.leave_batch()

    def restore_random_state(self) -> None:
        if self.resumed_random_state is not None:
            rng.restore(self.resumed_random_state, self.strategy.device)
            self.resumed_random_state = None

    def write_logs(self, values: dict[str, Tensor], step: int | None = None) -> None:
        """Give the loggers a row: at `step`, at a logged "step", or else at the update that it belongs to."""
        trainer, progress = self.trainer, self.progress
        if not values or not trainer.loggers or not trainer.is_global_zero:
            return
        row = {name: float(value) for name, value in values.items()}
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            follows_update = trainer.state.fn == "fit" and self.window.rounds == 0
            step = max(0, progress.logger_step - follows_update)
            row.setdefault("epoch", trainer.current_epoch)
        for logger in trainer.loggers:
            logger.log_metrics(row, step)
            logger.save()
