"""Keeping a run's resolved config beside its logs."""

import itertools
import os

from fulmen.callbacks import Callback
from fulmen.checkpoints import storage
from fulmen.cli.backend import Namespace
from fulmen.cli.parser import LightningArgumentParser
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_info


class SaveConfigCallback(Callback):
    """Writes the config, with every default and override in it, to the Trainer's `log_dir`.

    If a different one is there and `overwrite` is off, the new one gets a number: config-1.yaml. With `multifile`,
    sections that came from files of their own are saved so. Override `save_config` to keep it elsewhere too.
    """

    def __init__(
        self,
        parser: LightningArgumentParser,
        config: Namespace,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        multifile: bool = False,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and type(self).save_config is SaveConfigCallback.save_config:
            raise ConfigurationError(
                "With save_to_log_dir=False nothing would be saved. Override save_config, "
                "or pass save_config_callback=None."
            )
        self.parser = parser
        self.config = config
        self.config_filename = config_filename
        self.overwrite = overwrite
        self.multifile = multifile
        self.save_to_log_dir = save_to_log_dir
        self.already_saved = False

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if trainer.is_global_zero and not self.already_saved:
            if self.save_to_log_dir:
                self._write(trainer.log_dir)
            self.save_config(trainer, pl_module, stage)
        self.already_saved = True

    def save_config(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Called once, on the first process only. `self.parser.dump(self.config, skip_unset=False)` is the text."""

    def _write(self, folder: str) -> None:
        content = self.parser.dump(self.config, skip_unset=False).encode()
        for number in itertools.count():
            name = self._numbered_name(number)
            path = storage.resolve(os.path.join(folder, name))
            if self.overwrite or not path.exists():
                break
            with path.open("rb") as file:
                if file.read() == content:  # A restart has nothing new to save.
                    return
        if number:
            rank_zero_info(f"{folder} already has another {self.config_filename}, so this one is saved as {name}.")
        if self.multifile:
            path.parent.make_folder()
            self.parser.save(self.config, path.path, skip_unset=False, overwrite=self.overwrite, multifile=True)
        else:
            with path.replacement() as new, new.writing() as file:
                file.write(content)

    def _numbered_name(self, number: int) -> str:
        if number == 0:
            return self.config_filename
        stem, suffix = os.path.splitext(self.config_filename)
        if self.multifile:  # Its files name each other, so it is their folder that gets the number.
            return f"{stem}-{number}/{self.config_filename}"
        return f"{stem}-{number}{suffix}"


# It is the default of a public argument, so it keeps the name that it was released under. See compat/old_pickles.py.
SaveConfigCallback.__module__ = "fulmen.config_saving"
