"""Lightning's precision plugins and TorchSyncBatchNorm, each of which is one of the Trainer's arguments here."""

from typing import Any

from fulmen.compat.members.precision import PrecisionView
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.user_code import is_user_code
from fulmen.strategies.plugins import Plugin


class _MatchesViews(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """`isinstance(trainer.precision_plugin, MixedPrecision)` tells the run's precision."""
        if type(instance) is PrecisionView:
            return instance.precision in vars(cls).get("_stands_for", ())
        return super().__instancecheck__(instance)


def _require_no_methods(plugin: Plugin, remedy: str) -> None:
    for cls in filter(is_user_code, type(plugin).__mro__[:-1]):
        for name, member in vars(cls).items():
            if callable(member) and name != "__init__":
                raise ConfigurationError(f"Fulmen would never call {cls.__name__}.{name}. {remedy}")


class Precision(Plugin, metaclass=_MatchesViews):
    precision = "32-true"
    _stands_for: tuple[str, ...] = ("32-true", "64-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed")

    def choices(self) -> dict[str, Any]:
        _require_no_methods(self, "Subclass the strategy, and override its run_step, backward or optimizer_step.")
        return {"precision": self.precision}

    def _choose(self, precision: str, scaler: object = None) -> None:
        require_choice("precision", precision, self._stands_for)
        if scaler is not None:
            raise ConfigurationError(
                "Fulmen takes no GradScaler, because its ranks must skip an update together. Leave scaler out. "
                "DeepSpeedStrategy(initial_scale_power=..., loss_scale_window=...) has a scale that can be set."
            )
        self.precision = precision


class DoublePrecision(Precision):
    precision = "64-true"
    _stands_for = ("64-true",)


class HalfPrecision(Precision):
    _stands_for = ("16-true", "bf16-true")

    def __init__(self, precision: str = "16-true") -> None:
        self._choose(precision)


class MixedPrecision(Precision):
    """`device` is needless: autocast follows the run's device."""

    _stands_for = ("16-mixed", "bf16-mixed")

    def __init__(self, precision: str, device: str, scaler: Any = None) -> None:
        self._choose(precision, scaler)
        self.device = device


class FSDPPrecision(Precision):
    def __init__(self, precision: str, scaler: Any = None) -> None:
        self._choose(precision, scaler)


class DeepSpeedPrecision(Precision):
    def __init__(self, precision: str) -> None:
        self._choose(precision)


class TorchSyncBatchNorm(Plugin):
    def choices(self) -> dict[str, Any]:
        _require_no_methods(self, "Convert the layers in configure_model.")
        return {"sync_batchnorm": True}
