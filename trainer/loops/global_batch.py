"""`Trainer(global_batch_size=N)`: the same run on any number of ranks. Only such a run imports this.

Batches are counted as one process would count them, and every random draw follows from its place in the run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from fulmen.checks.global_batch import check_module, check_step, watch_generators
from fulmen.data.global_batches import GlobalBatchSource, GlobalBatchStream, describe_sizes
from fulmen.data.iterable import RankBatch, not_exact
from fulmen.data.seeding import derive_seed
from fulmen.data.stream import BatchStream
from fulmen.loops.data_sources import DataSources
from fulmen.metrics.recorder import Metrics
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_int

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


class GlobalBatchSources(DataSources):
    seeds_by_place = True
    stops_inside_update = False  # With more ranks, the same step would have ended the update.

    def __init__(self, trainer: Trainer, given: dict[str, Any], metrics: Metrics) -> None:
        super().__init__(trainer, given, metrics)
        self._stream: GlobalBatchStream
        #: What the batches of the running evaluation pass are seeded from.
        self._pass_seed = 0
        self._has_checked_module = False

    # Seeds

    @cached_property
    def _run_seed(self) -> int:
        """The script's seed, and not the generator's state: what set-up draws depends on the strategy and the rank."""
        return self._agree_on_seed()

    def _agree_on_seed(self) -> int:
        return self._trainer.strategy.mesh.world.broadcast(torch.initial_seed(), 0, "seeding")

    def seed(self, *place: object) -> None:
        self._seed_from(self._run_seed, *place)

    def _seed_from(self, *parts: object) -> None:
        rng.seed(derive_seed(*parts), self._trainer.strategy.device)

    # Loaders

    def _load(self, stage: str) -> None:
        """The hook may draw, as for a random split. Unless loaders are reloaded, a resume calls it in a later epoch."""
        trainer = self._trainer
        with rng.isolated(trainer.strategy.device):
            self.seed("loaders", stage, trainer.progress.epoch if trainer.reload_dataloaders_every_n_epochs else 0)
            super()._load(stage)

    def _make_streams(self, loaders: Any, hook: str, limit: float, **options: Any) -> list[BatchStream]:
        if hook != "train_dataloader":
            return super()._make_streams(loaders, hook, limit, as_one_process=True, **options)
        trainer = self._trainer
        check_step(trainer)
        group, size = trainer.strategy.mesh.data, _size(trainer)
        self._stream = GlobalBatchStream(loaders, hook, limit, group, size, as_one_process=True, **options)
        self._set_accumulation()
        return [self._stream]

    @property
    def _source(self) -> GlobalBatchSource:
        return self._stream.source

    def _set_accumulation(self) -> None:
        trainer = self._trainer
        if trainer.accumulate_grad_batches not in (1, trainer._derived_accumulation):
            raise _changed_accumulation(trainer)
        trainer.accumulate_grad_batches = trainer._derived_accumulation = self._source.steps_per_update

    # Batches

    def training_batches(self) -> Iterator[RankBatch]:
        trainer, progress = self._trainer, self._trainer.progress
        self.training()
        source = self._source
        source.resize(_size(trainer))  # A hook may change it between epochs.
        self._set_accumulation()
        is_first_epoch, self._has_checked_module = not self._has_checked_module, True
        if is_first_epoch:
            check_module(trainer, source)
        saved = (self._resumed or {}).get("global_batch")
        self.seed("order", progress.epoch)
        batches = super().training_batches()
        progress.batches_done = source.local_count(progress.position)
        if progress.position and not progress.is_last_batch:
            self._check_resumed_place(saved)
        return watch_generators(trainer, source, batches) if is_first_epoch else batches

    def evaluation_batches(self, stage: str, loader: int, at_most: float) -> Iterator[RankBatch]:
        if loader == 0:  # A hook may have set a seed, to get the same noise in every pass.
            self._pass_seed = self._agree_on_seed()
        self._seed_from(self._pass_seed, loader, "order")
        group = self._trainer.strategy.mesh.data
        for batch in super().evaluation_batches(stage, loader, at_most):
            self._seed_from(self._pass_seed, loader, batch.index * group.size + group.rank)
            yield batch
        self._seed_from(self._pass_seed, loader, "end")

    def ends_update(self, micro_batches: int) -> bool:
        trainer, source = self._trainer, self._source
        if trainer.accumulate_grad_batches != source.steps_per_update:
            raise _changed_accumulation(trainer)
        return trainer.progress.position % source.per_update + source.ranks >= source.per_update

    def enter_training_batch(self, batch: RankBatch) -> None:
        progress, source = self._trainer.progress, self._source
        offset = 0 if batch.is_filler else source.rank  # A filler is a copy of the step's first batch.
        batch.index = progress.position + offset
        number = progress.total_batches + 1
        progress.total_batches += batch.global_batches
        self._metrics.update_number = number - progress.position % source.per_update
        self.seed("batch", progress.epoch, batch.index)
        self.enter_batch(batch, 0, number + offset)

    def count_as_done(self, batch: RankBatch) -> None:
        progress = self._trainer.progress
        progress.position += batch.global_batches
        progress.batches_done = self._source.local_count(progress.position)

    def index_for_optimizer(self, batch: RankBatch) -> int:
        """That of the update's last batch, which all ranks know."""
        per_update = self._source.per_update
        end = math.ceil(self._trainer.progress.position / per_update) * per_update
        return int(min(end, self._stream.batch_count())) - 1

    def counted_batches(self) -> float:
        return self._stream.batch_count() if self._streams.get("train") else math.inf

    def completes_interval(self, interval: int, across_epochs: bool) -> bool:
        """An interval that ends inside an update lasts until the end of that update."""
        progress, per_update = self._trainer.progress, self._source.per_update
        if progress.position % per_update and not progress.is_last_batch:
            return False
        count = progress.total_batches if across_epochs else progress.position
        return count % interval < (progress.position - 1) % per_update + 1

    # Checkpoints

    def state_dict(self) -> dict[str, Any] | None:
        state = super().state_dict()
        if state is None or state is self._resumed:
            return state
        sizes = {"size": self._source.global_batch_size, "batch_size": self._source.batch_size}
        return {**state, "global_batch": {**sizes, "seed": self._run_seed}}

    def load_state_dict(self, state: dict[str, Any] | None, same_ranks: bool) -> None:
        saved = (state or {}).get("global_batch")
        if saved is not None and saved["seed"] != self._run_seed:
            self._run_seed = saved["seed"]
            self.forget("train")  # `estimated_stepping_batches` may have loaded it, with the other seed.
        elif saved is None:
            not_exact("the checkpoint comes from a run without global_batch_size, which drew other random numbers")
        super().load_state_dict(state, same_ranks)

    def _check_resumed_place(self, saved: dict[str, Any] | None) -> None:
        """With other sizes, the epoch can go on only from where an update ends by both the old and the new ones."""
        source, session = self._source, self._trainer._session
        if saved is not None and (saved["size"], saved["batch_size"]) == (source.global_batch_size, source.batch_size):
            return
        if source.begins_inside_update or (session is not None and session.updater.has_pending_gradients):
            before = "no global_batch_size" if saved is None else describe_sizes(saved["size"], saved["batch_size"])
            raise ConfigurationError(
                f"The checkpoint's run had {before}, and this one has "
                f"{describe_sizes(source.global_batch_size, source.batch_size)}. After {source.samples_given} "
                "samples of the epoch, one of the two is inside an update. Put the sizes back, or resume from the end "
                "of an epoch."
            )


def _size(trainer: Trainer) -> int:
    size: Any = trainer.global_batch_size
    require_int("global_batch_size", size, 1)
    return size


def _changed_accumulation(trainer: Trainer) -> ConfigurationError:
    return ConfigurationError(
        f"accumulate_grad_batches has been set to {trainer.accumulate_grad_batches}, but global_batch_size decides it. "
        "To change the size of an update, set trainer.global_batch_size in on_train_epoch_start."
    )
