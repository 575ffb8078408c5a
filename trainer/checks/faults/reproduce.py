"""`fulmen.replay_batch`: the step that a NonFiniteError has saved, once more on one device."""

from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from fulmen.callbacks import Callback
from fulmen.checkpoints.io import PathLike
from fulmen.checks.faults import batch_file, layers
from fulmen.checks.faults.replay import Batch, Outcome, replaying
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.optim.nonfinite import NonFiniteError
from fulmen.trainer import Trainer

_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}


class _Replayed(Exception):
    """Ends the fit before its first batch."""


class _Replay(Callback):
    def __init__(self, batch: Batch, content: dict[str, Any]) -> None:
        self._batch = batch
        self._content = content
        self.outcome: Outcome | None = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        assert trainer._session is not None
        trainer.progress.epoch = self._content["epoch"]
        pl_module.on_train_epoch_start()  # It would come after this hook, and the step may need what it sets.
        if self._content["state_dict"]:
            trainer.strategy.load_module_state(self._content["state_dict"], pl_module.strict_loading is not False)
        with replaying(trainer._session, catches_errors=False) as replayer:
            self.outcome = replayer.run(self._batch, is_traced=True)
        raise _Replayed


def replay_batch(
    model: Module, path: PathLike, *, datamodule: DataModule | None = None, weights_only: bool = True, **options: Any
) -> None:
    """Run `training_step` and its backward pass on a saved batch, and raise NonFiniteError if they still fail.

    `model` gets the file's weights, and no optimizer steps. `options` are arguments of the Trainer.
    """
    batch, content = batch_file.load(path, weights_only)
    replay = _Replay(batch, content)
    callbacks = [replay, *options.pop("callbacks", [])]
    trainer = Trainer(**{"devices": 1, **_QUIET, **content["trainer"], **options}, callbacks=callbacks)
    # No batch is taken from it, but a scheduler may ask for its length.
    loader: Any = None if datamodule else DataLoader(range(1000))  # type: ignore[arg-type]
    with suppress(_Replayed):
        trainer.fit(model, loader, datamodule=datamodule)
    assert replay.outcome is not None
    if not replay.outcome.is_finite:
        where = " ".join(layers.describe(replay.outcome.trace, None))
        raise NonFiniteError(f"The loss or gradient of the batch from step {batch.step} is not finite. {where}")
