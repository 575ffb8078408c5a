"""Where a run's loaders come from, and when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fulmen.data.iterable import RankBatch
from fulmen.data.stream import BatchStream, flatten_loaders
from fulmen.hooks import DataHooks, ModuleHooks
from fulmen.progress import Progress
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import overrides
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_HOOK_PREFIX = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}


class DataSources:
    """The streams of a run by stage: "train", "validation", "test" or "predict".

    Loaders given to the Trainer win over a DataModule's, and those over the module's.
    """

    def __init__(self, trainer: Trainer, given: dict[str, Any]) -> None:
        self.trainer, self.given = trainer, given
        self._streams: dict[str, list[BatchStream]] = {}
        self._loaded_in_epoch: dict[str, int] = {}
        #: If loaders are reloaded: the random state in which each stage's hook was last called.
        self._loaded_from: dict[str, rng.RandomState] = {}
        #: What a checkpoint knew of the training loaders, until they are opened.
        self._resumed: dict[str, Any] | None = None
        #: If the training data is not dealt out: the random state in which its epoch began.
        self._random_at_start: rng.RandomState | None = None
        #: The validation hook has returned nothing.
        self._validation_is_empty = False
        self.settle_validation()
        if trainer.state.fn == "fit" and self._source("validation") is not None and not self._has_validation_step():
            rank_zero_warn("There is a validation loader but no validation_step, so nothing is validated.")

    def settle_validation(self) -> None:
        """Settle whether there is anything to validate. Hooks may have added a loader, or changed the limit."""
        has_data = self._source("validation") is not None and not self._validation_is_empty
        self.validates = has_data and self._has_validation_step() and self.trainer.limit_val_batches > 0

    def _has_validation_step(self) -> bool:
        return overrides(self.trainer.lightning_module, "validation_step", ModuleHooks)

    def hook(self, name: str, module_only: bool = False) -> Callable[..., Any] | None:
        """The DataModule's override of a data hook, or else the module's."""
        for owner in (None if module_only else self.trainer.datamodule, self.trainer.lightning_module):
            if overrides(owner, name, DataHooks):
                return getattr(owner, name)
        return None

    def require(self, stage: str) -> None:
        if self._source(stage) is None:
            raise ConfigurationError(
                f"There is no data to {self.trainer.state.fn} on. Pass a loader or a DataModule, "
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
        every, limit = self.trainer.reload_dataloaders_every_n_epochs, self._limit(stage)
        was_off = stage == "validation" and not self._streams[stage]
        if was_off or (every and self.trainer.current_epoch - self._loaded_in_epoch[stage] >= every):
            self._load(stage)
        for index, stream in enumerate(self._streams[stage]):
            if limit and (stream.limit, type(stream.limit)) != (limit, type(limit)):  # 1 is a count, and 1.0 is all
                stream.limit = limit
                self.trainer.batch_counts[stage][index] = stream.measure()

    def training_rounds(self, progress: Progress) -> Iterator[RankBatch]:
        """The rest of this epoch. The data set may have changed its length since the last one."""
        stream = self.training()
        self.trainer.batch_counts["train"] = [stream.measure()]
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            self._random_at_start = None if stream.is_split else rng.capture()
            return stream.batches(progress.epoch, progress.position)
        for feed, state in zip(stream.sources, resumed["feeds"], strict=False):
            feed.resume_epoch(state)
        self._random_at_start = resumed["random_at_start"]
        with rng.isolated():
            if self._random_at_start is not None:  # a stream that is replayed shuffles as it did before
                rng.restore(self._random_at_start)
            return stream.batches(progress.epoch, progress.position)

    def restore_between_epochs(self) -> None:
        """After a resume at the start of an epoch, give the loaders the state in which the last one left them."""
        resumed, self._resumed = self._resumed, None
        for feed, state in zip(self.training().sources, resumed["feeds"] if resumed else (), strict=False):
            feed.resume_before_epoch(state)

    def state_dict(self) -> dict[str, Any] | None:
        """What it takes for this rank to go on with the training data."""
        if self._resumed is not None or not self._streams.get("train"):
            return self._resumed
        return {
            "feeds": [feed.state_dict() for feed in self.training().sources],
            "random_at_start": self._random_at_start,
            "loaded": {stage: (self._loaded_in_epoch[stage], state) for stage, state in self._loaded_from.items()},
        }

    def load_state_dict(self, state: dict[str, Any] | None, same_ranks: bool) -> None:
        progress, self._resumed = self.trainer.progress, state
        now = progress.epoch
        # Each hook is called in the epoch and the random state of its last call, to give the loaders that it gave then.
        for stage, (epoch, random_state) in (state or {}).get("loaded", {}).items():
            progress.epoch = epoch
            with rng.isolated():
                rng.restore(random_state)
                self._load(stage)
        progress.epoch = now
        if state is not None and not same_ranks and state["random_at_start"] is not None:
            rank_zero_warn(
                "Each rank reads its own stream, and there is another number of ranks now, so this epoch may repeat or "
                "miss samples."
            )
            # Only a dealt loader's state, which has "drawn_from", holds for any number of ranks.
            self._resumed = {**state, "feeds": [each if "drawn_from" in each else {} for each in state["feeds"]]}

    def close(self, *stages: str) -> None:
        for stage in stages or list(self._streams):
            for stream in self._streams.pop(stage, []):
                for feed in stream.sources:
                    feed.close()

    def _source(self, stage: str) -> Callable[[], Any] | None:
        if self.given.get(stage) is not None:
            return lambda: self.given[stage]
        # The DataModule of an earlier call stays attached, but does not add its loaders to those that are given.
        has_given = any(loader is not None for loader in self.given.values())
        return self.hook(f"{_HOOK_PREFIX[stage]}_dataloader", module_only=has_given)

    def _limit(self, stage: str) -> float:
        return getattr(self.trainer, f"limit_{_HOOK_PREFIX[stage]}_batches")

    def _load(self, stage: str) -> None:
        trainer, hook, limit = self.trainer, f"{_HOOK_PREFIX[stage]}_dataloader", self._limit(stage)
        if trainer.reload_dataloaders_every_n_epochs:
            self._loaded_from[stage] = rng.capture()
        source, loaders, members = self._source(stage), None, []
        if source is not None and limit != 0 and (stage != "validation" or self.validates):
            loaders = source()
            if stage == "train":  # several loaders make one stream
                members = [loaders]
            elif trainer.state.fn == "fit" and (loaders is None or loaders == []):  # a fit may do without validation
                self._validation_is_empty = True
            else:
                members = flatten_loaders(loaders, hook)
        if stage == "validation" and not members:
            self.validates = False
        self.close(stage)
        group, split = trainer.strategy.group, trainer.use_distributed_sampler
        overfits = stage == "train" and trainer.overfit_batches > 0
        self._streams[stage] = [
            BatchStream(each, hook, limit, group, split=split, same_batches=overfits) for each in members
        ]
        self._loaded_in_epoch[stage] = trainer.current_epoch
        trainer.loaders[stage] = loaders
        trainer.batch_counts[stage] = [stream.length for stream in self._streams[stage]]
