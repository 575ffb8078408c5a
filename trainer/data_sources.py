"""Where a run's loaders come from, and when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fulmen.dealing import DealtFeed
from fulmen.dispatch import overrides
from fulmen.hooks import DataHooks, ModuleHooks
from fulmen.progress import Progress
from fulmen.strategies.errors import ConfigurationError
from fulmen.stream import Round, Stream, flatten_loaders
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_HOOK_PREFIX = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}


class DataSources:
    """Loaders given to the Trainer win over a DataModule's, and those over the module's."""

    def __init__(self, trainer: Trainer, given: dict[str, Any]) -> None:
        self.trainer, self.given = trainer, given
        self._streams: dict[str, list[Stream]] = {}
        self._loaded_in_epoch: dict[str, int] = {}
        #: What a checkpoint knew of the training loaders, until they are opened.
        self.resumed: list[dict[str, Any] | None] = []
        has_step = overrides(trainer.lightning_module, "validation_step", ModuleHooks)
        has_data = self._source("validation") is not None
        self.validates = has_step and has_data and trainer.limit_val_batches > 0
        if trainer.state.fn == "fit" and has_data and not has_step:
            rank_zero_warn("There is a validation loader but no validation_step, so nothing is validated.")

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

    def training(self) -> Stream:
        if "train" not in self._streams:
            self._load("train")
        return self._streams["train"][0]

    def evaluation(self, stage: str) -> list[Stream]:
        """One stream for each loader."""
        if stage not in self._streams:
            self._load(stage)
        return self._streams[stage]

    def reload_if_due(self, stage: str) -> None:
        every = self.trainer.reload_dataloaders_every_n_epochs
        if every and self.trainer.current_epoch - self._loaded_in_epoch[stage] >= every:
            self._load(stage)

    def training_rounds(self, progress: Progress) -> Iterator[Round]:
        """The rest of this epoch. The data set may have changed its length since the last one."""
        stream = self.training()
        self.trainer.batch_counts["train"] = [stream.measure()]
        for feed, state in zip(stream.feeds, self.resumed, strict=False):
            if isinstance(feed, DealtFeed) and state is not None:
                feed.set_generator_states(state["generators"])
                feed.drawn_from = state["drawn_from"]
                feed.redraws = progress.position > 0 and feed.drawn_from is not None
        self.resumed = []
        return stream.rounds(progress.epoch, progress.position)

    def state_dict(self) -> list[dict[str, Any] | None]:
        """What it takes to draw the training loaders' order again."""
        if self.resumed or "train" not in self._streams:
            return self.resumed
        return [
            {"drawn_from": feed.drawn_from, "generators": feed.generator_states()}
            if isinstance(feed, DealtFeed)
            else None
            for feed in self.training().feeds
        ]

    def _source(self, stage: str) -> Callable[[], Any] | None:
        if self.given.get(stage) is not None:
            return lambda: self.given[stage]
        # The DataModule of an earlier call stays attached, but does not add its loaders to those that are given.
        has_given = any(loader is not None for loader in self.given.values())
        return self.hook(f"{_HOOK_PREFIX[stage]}_dataloader", module_only=has_given)

    def _load(self, stage: str) -> None:
        trainer, prefix = self.trainer, _HOOK_PREFIX[stage]
        hook, limit, source = f"{prefix}_dataloader", getattr(trainer, f"limit_{prefix}_batches"), self._source(stage)
        is_off = source is None or (limit == 0 or (stage == "validation" and not self.validates))
        loaders = None if is_off or source is None else source()
        # A fit may do without validation data, and a hook may say so by returning nothing.
        if is_off or (trainer.state.fn == "fit" and stage == "validation" and (loaders is None or loaders == [])):
            members: list[Any] = []
            self.validates &= stage != "validation"
        else:
            members = [loaders] if stage == "train" else flatten_loaders(loaders, hook)
        options = {
            "split": trainer.use_distributed_sampler,
            "same_batches": stage == "train" and trainer.overfit_batches > 0,
        }
        self._streams[stage] = [Stream(member, hook, limit, trainer.strategy.group, **options) for member in members]
        self._loaded_in_epoch[stage] = trainer.current_epoch
        trainer.loaders[stage] = loaders
        trainer.batch_counts[stage] = [stream.length for stream in self._streams[stage]]
