"""The parts of a run that `plugins=` can replace, and their defaults. The plugins themselves are in compat/plugins/."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fulmen.strategies.comm.cluster import World, launched_world
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common.errors import ConfigurationError


class Plugin:
    """The base of cluster environments, of CheckpointIO and of the precision plugins."""

    def choices(self) -> dict[str, Any]:
        """The fields of `Plugins` that it sets."""
        raise NotImplementedError

    def teardown(self) -> None:
        """Called when a run ends."""


@dataclass(frozen=True)
class Launcher:
    """What has started the processes. This one reads the variables of torchrun and SLURM."""

    def world(self) -> World | None:
        """This process's place, if all ranks are running already."""
        return launched_world()

    def configure(self, hardware: Hardware) -> None:
        """Called in each process, with what the Trainer has chosen."""

    def requeues_on(self, number: int) -> bool:
        """Not on SIGTERM, which is also how a cancelled job is told to end."""
        return signal.Signals(number).name == "SIGUSR1"


@dataclass(frozen=True)
class Plugins:
    given: tuple[Plugin, ...] = ()
    launcher: Launcher = Launcher()
    #: A `Store` of fulmen.checkpoints, or None for the plain one.
    checkpoint_store: Any = None
    saves_in_background: bool = False
    precision: str | None = None
    sync_batchnorm: bool = False

    @classmethod
    def of(cls, *arguments: Any) -> "Plugins":
        """Each argument is a plugin, a list of them, or None."""
        lists = [item if isinstance(item, Iterable) and not isinstance(item, str) else [item] for item in arguments]
        given = {id(plugin): plugin for plugins in lists for plugin in plugins if plugin is not None}.values()
        choices: dict[str, Any] = {}
        for plugin in given:
            if not isinstance(plugin, Plugin):
                raise ConfigurationError(
                    f"{plugin!r} is no plugin of Fulmen's. Give a ClusterEnvironment, a CheckpointIO or a Precision "
                    "from fulmen.plugins. For anything else, use precision=... and strategy=...."
                )
            if choices.keys() & (added := plugin.choices()):
                raise ConfigurationError(f"{type(plugin).__name__} is the second plugin of its kind. Give only one.")
            choices |= added
        return cls(tuple(given), **choices)

    def teardown(self) -> None:
        for plugin in self.given:
            plugin.teardown()
