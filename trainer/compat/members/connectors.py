"""The parts of Lightning's private connectors that libraries use."""

from typing import Any

from fulmen.compat.members.loops import View
from fulmen.loops import snapshot
from fulmen.strategies.common.user_code import call_in_any_form


class LoggerConnector(View):
    @property
    def should_update_logs(self) -> bool:
        """This batch's metrics go to the loggers. Those of an evaluation pass always do."""
        trainer = self.trainer
        if not trainer.training:
            return not trainer.sanity_checking and trainer.log_every_n_steps > 0
        return trainer.is_logging_step or trainer.should_stop

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return self.trainer.callback_metrics

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return self.trainer.logged_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return self.trainer.progress_bar_metrics

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        trainer = self.trainer
        trainer.logged_metrics.update(metrics)
        row = {name: float(value) for name, value in metrics.items()}
        if step is None:
            step = int(row.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
            row.setdefault("epoch", trainer.current_epoch)
        for logger in trainer.loggers if trainer.is_global_zero else []:
            call_in_any_form(logger.log_metrics, metrics=row, step=step)
            logger.save()


class CheckpointConnector(View):
    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        """What `save_checkpoint` would write, whole on rank 0. Call it on every rank."""
        self.trainer.strategy.sync_weights()
        with snapshot.live_weights(self.trainer):
            return snapshot.build(self.trainer, bool(weights_only))
