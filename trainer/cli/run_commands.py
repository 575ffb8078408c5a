"""The subcommands of `fulmen` that build a run from a config."""

import sys
from contextlib import nullcontext
from typing import Any

from fulmen.callbacks import Callback
from fulmen.cli.lightning_cli import LightningCLI
from fulmen.hooks import ModuleHooks
from fulmen.planner.meta_copy import building_without_weights
from fulmen.strategies.comm.devices import device_indices
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import overrides
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_warn


class Command(LightningCLI):
    """To add a subcommand, add it to `subcommands` and to `main.RUNS`, and give this class a method of its name."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        runs = LightningCLI.subcommands()
        return {**runs, "check": {*runs["fit"], "verbose"}, "plan": {"model", "batch", "datamodule", "verbose"}}

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(*args, **kwargs)
        for parser in self.parser.subcommand_parsers.values():  # In a run's config, these belong under `trainer`.
            parser.foreign_keys -= {"devices", "accelerator"}

    def instantiate_classes(self) -> None:
        with building_without_weights() if self.subcommand == "plan" else nullcontext():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """A plan may be for devices that this machine lacks. Its Trainer then has as many CPU devices."""
        try:
            return super().instantiate_trainer(**kwargs)
        except ConfigurationError:
            if self.subcommand != "plan":
                raise
        options = self._section(self.config_init)
        if not options["accelerator"] and options["trainer.accelerator"] != "auto":
            options["accelerator"] = options["trainer.accelerator"]
        devices = options["trainer.devices"]
        count = 1 if devices in ("auto", -1, "-1") else len(device_indices(devices, "cuda"))
        return super().instantiate_trainer(**kwargs, accelerator="cpu", devices=count, sync_batchnorm=False)

    def check(self, **arguments: Any) -> None:
        """Only the first rank fails, so that the others' exit is not taken for a crash."""
        if not self.trainer.check(**arguments).ok and self.trainer.is_global_zero:
            sys.exit(1)

    def before_predict(self) -> None:
        hooks = ("on_predict_batch_end", "on_predict_epoch_end", "on_predict_end")
        bar = self.trainer.progress_bar_callback
        callbacks = [callback for callback in self.trainer.callbacks if callback is not bar]
        module_may_save = any(overrides(self.model, hook, ModuleHooks) for hook in hooks)
        callback_may_save = any(overrides(callback, hook, Callback) for callback in callbacks for hook in hooks)
        if not module_may_save and not callback_may_save:
            rank_zero_warn(
                "Unless predict_step saves its results, nothing will. Add fulmen.callbacks.SaveLogits or a "
                "BasePredictionWriter to trainer.callbacks."
            )
