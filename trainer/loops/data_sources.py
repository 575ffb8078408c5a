"""Where a run's loaders come from, when they are asked for, and how a batch gets to the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fulmen.data.iterable import RankBatch, not_exact
from fulmen.data.step_iterator import IteratorStream, takes_iterator
from fulmen.data.stream import BatchStream, make_streams
from fulmen.hooks import DataHooks, ModuleHooks
from fulmen.metrics.recorder import Metrics
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.common.user_code import defines, is_library_code, overrides
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_HOOK_PREFIX = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def find_data_hook(trainer: Trainer, name: str, module_only: bool = False) -> Callable[..., Any] | None:
    """The DataModule's override of a data hook, or else the module's."""
    has_hook = overrides if name in _TRANSFER_HOOKS else defines
    if not module_only and has_hook(trainer.datamodule, name, DataHooks):
        return getattr(trainer.datamodule, name)
    if has_hook(trainer.lightning_module, name, DataHooks):
        return getattr(trainer.lightning_module, name)
    return None


class DataSources:
    """The streams of a run by stage: "train", "validation", "test" or "predict".

    Loaders given to the Trainer win over a DataModule's, and those over the module's. It also says which batches make
    an update, and how they are counted and seeded: loops/global_batch.py has other answers to that.
    """

    #: `seed` decides the random numbers, so that no rank's random state matters.
    seeds_by_place = False
    #: A request to stop does not wait for the end of the update.
    stops_inside_update = True

    def __init__(self, trainer: Trainer, given: dict[str, Any], metrics: Metrics) -> None:
        self._trainer = trainer
        #: The loaders that were passed to the Trainer, by stage.
        self.given = given
        self._metrics = metrics
        self._transfer_hooks = [find_data_hook(trainer, name) for name in _TRANSFER_HOOKS]
        self._transfers_plainly = not any(self._transfer_hooks) and trainer.strategy.precision.weight_dtype is None
        self._streams: dict[str, list[Any]] = {}
        self._loaded_in_epoch: dict[str, int] = {}
        #: If loaders are reloaded: the random state in which each stage's hook was last called.
        self._loaded_from: dict[str, rng.RandomState] = {}
        #: What a checkpoint knew of the training loaders, until they are opened.
        self._resumed: dict[str, Any] | None = None
        #: If the training data is not split among the ranks: the random state in which its epoch began.
        self._random_at_start: rng.RandomState | None = None
        #: The validation hook has returned nothing.
        self._validation_is_empty = False
        #: The current batch, between `enter_batch` and `leave_batch`.
        self.batch: RankBatch | None = None
        #: There is something to validate.
        self.validates = False
        self.update_has_validation()
        if trainer.state.fn == "fit" and self.source("validation") is not None and not self._has_validation_step():
            rank_zero_warn("There is a validation loader but no validation_step, so nothing is validated.")

    # Loaders

    def update_has_validation(self) -> None:
        """Hooks may have added a validation loader, or changed the limit."""
        has_data = self.source("validation") is not None and not self._validation_is_empty
        self.validates = has_data and self._has_validation_step() and self._trainer.limit_val_batches > 0

    def is_validation_epoch(self) -> bool:
        every = self._trainer.check_val_every_n_epoch
        return self.validates and (every is None or (self._trainer.progress.epoch + 1) % every == 0)

    def require(self, stage: str) -> None:
        if self.source(stage) is None:
            raise ConfigurationError(
                f"There is no data to {self._trainer.state.fn} on. Pass a loader or a DataModule, "
                f"or define {_HOOK_PREFIX[stage]}_dataloader."
            )

    def training(self) -> BatchStream:
        if "train" not in self._streams:
            self._load("train")
        return self._streams["train"][0]

    def evaluation(self, stage: str) -> list[BatchStream]:
        """One stream for each loader."""
        if stage not in self._streams:
            self._load(stage)
        return self._streams[stage]

    def reload_if_due(self, stage: str) -> None:
        """Ask for the loaders again if that is due, and take up a limit that a hook has changed."""
        every = self._trainer.reload_dataloaders_every_n_epochs
        limit = self._limit(stage)
        was_off = stage == "validation" and not self._streams.get(stage)
        if was_off or (every and self._trainer.current_epoch - self._loaded_in_epoch[stage] >= every):
            self._load(stage)
        for index, stream in enumerate(self._streams[stage]):
            if limit and (stream.limit, type(stream.limit)) != (limit, type(limit)):  # 1 is a count, and 1.0 is all.
                stream.limit = limit
                self._trainer.batch_counts[stage][index] = stream.measure()

    def postpones_validation(self) -> bool:
        """Loaders that are reloaded are first asked for in an epoch that validates, and the count starts there."""
        trainer = self._trainer
        return trainer.reload_dataloaders_every_n_epochs > 0 and (trainer.is_resumed or not self.is_validation_epoch())

    def forget(self, stage: str) -> None:
        """The stage's next pass asks for the loaders again."""
        self.close(stage)
        self._loaded_from.pop(stage, None)

    def close(self, *stages: str) -> None:
        """End the loaders' workers. Without `stages`, those of all stages."""
        for stage in stages or list(self._streams):
            for stream in self._streams.pop(stage, []):
                for source in stream.sources:
                    source.close()

    # Batches

    def training_batches(self) -> Iterator[RankBatch]:
        """The rest of this epoch. The data set may have changed its length since the last one."""
        stream, progress = self.training(), self._trainer.progress
        self._trainer.batch_counts["train"] = [stream.measure()]
        resumed = self._take_resumed()
        if resumed is None:
            self._random_at_start = None if stream.is_split else rng.capture()
            return stream.batches(progress.epoch, progress.position)
        stream.load_state_dict(resumed["feeds"], is_inside_epoch=True)
        self._random_at_start = resumed["random_at_start"]
        with rng.isolated():
            if self._random_at_start is not None:  # A stream that is replayed must shuffle as it did before.
                rng.restore(self._random_at_start)
            batches = stream.batches(progress.epoch, progress.position)
        progress.move_to(stream.position, stream.group.size)
        return batches

    def evaluation_batches(self, stage: str, loader: int, at_most: float) -> Iterator[RankBatch]:
        return self.evaluation(stage)[loader].batches(self._trainer.progress.epoch, at_most=at_most)

    def enter_batch(self, batch: RankBatch, loader: int, number: int) -> None:
        """Put the batch on the device, and make it the one that `self.log` refers to."""
        if batch.iterator is not None:
            batch.iterator.loader = loader  # Such a step moves its batches itself.
        elif self._transfers_plainly or batch.data is None:
            batch.data = move_to_device(batch.data, self._trainer.strategy.device)
        else:
            batch.data = self.transfer(batch.data, loader)
        self.batch = batch
        self._metrics.enter_batch(batch.data, batch.size, number, batch.is_filler)

    def leave_batch(self) -> None:
        self.batch = None
        self._metrics.leave_batch()

    # The place of a training batch in the run

    def seed(self, *place: object) -> None:
        """The loops call this before the user's code that may draw. Here each rank's stream simply goes on."""

    def ends_update(self, micro_batches: int) -> bool:
        """Whether the next batch completes an update that has had `micro_batches`. An epoch's last one does anyway."""
        return micro_batches + 1 >= self._trainer.accumulate_grad_batches

    def enter_training_batch(self, batch: RankBatch) -> None:
        progress = self._trainer.progress
        progress.total_batches += 1
        self.enter_batch(batch, 0, progress.total_batches)

    def count_as_done(self, batch: RankBatch) -> None:
        progress = self._trainer.progress
        progress.batches_done += 1
        progress.position += batch.global_batches

    def index_for_optimizer(self, batch: RankBatch) -> int:
        """The `batch_idx` of `optimizer_step` and `optimizer_zero_grad`."""
        return batch.index

    def counted_batches(self) -> float:
        """The length of an epoch, as `val_check_interval` counts it."""
        return self._trainer.num_training_batches

    def completes_interval(self, interval: int, across_epochs: bool) -> bool:
        progress = self._trainer.progress
        return (progress.total_batches if across_epochs else progress.batches_done) % interval == 0

    # Checkpoints

    def state_dict(self) -> dict[str, Any] | None:
        """What it takes for this rank to go on with the training data."""
        if self._resumed is not None or not self._streams.get("train"):
            return self._resumed
        return {
            "feeds": self.training().state_dict(),
            "random_at_start": self._random_at_start,
            "loaded": {stage: (self._loaded_in_epoch[stage], state) for stage, state in self._loaded_from.items()},
        }

    def load_state_dict(self, state: dict[str, Any] | None, same_ranks: bool) -> None:
        """The loaders get their state when the epoch begins: in `restore_between_epochs` or `training_batches`."""
        self._resumed = state
        if state is None:
            return
        if "global_batch" in state and not self.seeds_by_place:
            not_exact("the checkpoint comes from a run with global_batch_size, and this one has none")
        progress = self._trainer.progress
        resumed_epoch = progress.epoch
        # Each hook is called in the epoch and the random state of its last call, to give the loaders that it gave then.
        for stage, (epoch, random_state) in state.get("loaded", {}).items():
            progress.epoch = epoch
            with rng.isolated():
                rng.restore(random_state)
                self._load(stage)
        progress.epoch = resumed_epoch
        if not same_ranks and state["random_at_start"] is not None:
            rank_zero_warn(
                "Each rank reads its own stream, and there is another number of ranks now, so this epoch may repeat or "
                "miss samples."
            )
            # Only a split loader's state, which has "drawn_from", holds for any number of ranks.
            self._resumed = {**state, "feeds": [saved if "drawn_from" in saved else {} for saved in state["feeds"]]}

    def restore_between_epochs(self) -> None:
        """After a resume at the start of an epoch, give the loaders the state in which the last one left them."""
        resumed = self._take_resumed()
        stream = self.training()
        if resumed is not None:
            stream.load_state_dict(resumed["feeds"], is_inside_epoch=False)

    def _take_resumed(self) -> dict[str, Any] | None:
        resumed = self._resumed
        self._resumed = None
        return resumed

    def _has_validation_step(self) -> bool:
        return defines(self._trainer.lightning_module, "validation_step", ModuleHooks)

    def source(self, stage: str) -> Callable[[], Any] | None:
        """What gives the stage's loaders, if anything does."""
        if self.given.get(stage) is not None:
            return lambda: self.given[stage]
        # The DataModule of an earlier call stays attached, but does not add its loaders to those that are given.
        has_given = any(loader is not None for loader in self.given.values())
        return find_data_hook(self._trainer, f"{_HOOK_PREFIX[stage]}_dataloader", module_only=has_given)

    def _limit(self, stage: str) -> float:
        return getattr(self._trainer, f"limit_{_HOOK_PREFIX[stage]}_batches")

    def _load(self, stage: str) -> None:
        trainer = self._trainer
        hook = f"{_HOOK_PREFIX[stage]}_dataloader"
        limit = self._limit(stage)
        if trainer.reload_dataloaders_every_n_epochs:
            self._loaded_from[stage] = rng.capture()
        source = self.source(stage)
        is_wanted = limit != 0 and (stage != "validation" or self.validates)
        loaders: Any = source() if source is not None and is_wanted else None
        if source is None:
            is_wanted = False
        elif is_wanted and stage == "validation" and trainer.state.fn == "fit" and (loaders is None or loaders == []):
            self._validation_is_empty = True  # A fit may do without validation.
            is_wanted = False
        if stage == "validation" and not is_wanted:
            self.validates = False
        self.close(stage)
        overfits = stage == "train" and trainer.overfit_batches > 0
        # A library may pass an empty loader for "none", which its user could not mend.
        may_be_empty = trainer.state.fn == "fit" and is_library_code(trainer.lightning_module.training_step)
        options = {"split": trainer.use_distributed_sampler, "same_batches": overfits, "may_be_empty": may_be_empty}
        self._streams[stage] = self._make_streams(loaders, hook, limit, **options) if is_wanted else []
        if is_wanted and not any(stream.length for stream in self._streams[stage]):
            rank_zero_warn(f"{hook} gives no batches, so its loop is skipped.")
            if stage == "validation":
                self._streams[stage], self._validation_is_empty, self.validates = [], True, False
        if takes_iterator(getattr(trainer.lightning_module, "training_step" if stage == "train" else f"{stage}_step")):
            self._streams[stage] = [IteratorStream(stream) for stream in self._streams[stage]]
        self._loaded_in_epoch[stage] = trainer.current_epoch
        # As in Lightning, the Trainer shows the loaders inside a CombinedLoader.
        trainer.loaders[stage] = loaders.iterables if hasattr(type(loaders), "as_streams") else loaders
        trainer.batch_counts[stage] = [stream.length for stream in self._streams[stage]]

    def _make_streams(self, loaders: Any, hook: str, limit: float, **options: Any) -> list[BatchStream]:
        return make_streams(loaders, hook, limit, self._trainer.strategy.mesh.data, **options)

    @property
    def has_transfer_hooks(self) -> bool:
        return any(self._transfer_hooks)

    def transfer(self, data: Any, loader: int = 0) -> Any:
        """What the loader has given, as the step gets it."""
        strategy = self._trainer.strategy
        before, transfer, after = self._transfer_hooks
        data = strategy.precision.convert_batch(data)
        if before is not None:
            data = before(data, loader)
        data = move_to_device(data, strategy.device) if transfer is None else transfer(data, strategy.device, loader)
        return data if after is None else after(data, loader)
