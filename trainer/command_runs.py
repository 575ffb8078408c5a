"""The subcommands of `fulmen` that build a run from a config."""

from fulmen.callbacks import Callback
from fulmen.cli import LightningCLI
from fulmen.dispatch import overrides
from fulmen.hooks import ModuleHooks
from fulmen.utilities import rank_zero_warn


class Command(LightningCLI):
    """To add a subcommand, add it to `subcommands` and to `command.RUNS`, and give this class a method of its name."""

    def before_predict(self) -> None:
        hooks = ("on_predict_batch_end", "on_predict_epoch_end", "on_predict_end")
        owners = [(self.model, ModuleHooks), *((each, Callback) for each in self.trainer.callbacks)]
        bar = self.trainer.progress_bar_callback
        if not any(overrides(owner, hook, base) for owner, base in owners if owner is not bar for hook in hooks):
            rank_zero_warn(
                "Unless predict_step saves its results, nothing will. Add fulmen.callbacks.SaveLogits or a "
                "BasePredictionWriter to trainer.callbacks."
            )
