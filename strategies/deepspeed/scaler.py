"""Loss scaling by the rules of a config's `fp16` section."""

from typing import Any

from fulmen.strategies.deepspeed.config import LossScaleSettings
from fulmen.strategies.engine.scaler import LossScaler, Moved


class ConfiguredLossScaler(LossScaler):
    """The scale halves only from the `hysteresis`-th overflow on, and doubles after each `window` without one."""

    def __init__(self, settings: LossScaleSettings, unscales: bool) -> None:
        super().__init__(unscales)
        self._settings = settings
        self._scale = float(settings.fixed or 2**settings.initial_power)
        self._overflows = 0

    def update(self, are_finite: Moved) -> None:
        """This waits for the device's answer, as DeepSpeed does."""
        settings = self._settings
        if settings.fixed:
            return
        if not are_finite:
            self._good_updates = 0
            self._overflows += 1
            if self._overflows >= settings.hysteresis:
                self._scale = max(self.get_scale() / 2, settings.minimum)
            return
        grows = bool(self._good_updates and self._good_updates % settings.window == 0)
        self._good_updates += 1
        if grows:
            self._scale *= 2
        if grows or settings.consecutive_hysteresis:
            self._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._settings.fixed:
            super().load_state_dict(state)
            self._overflows = state.get("overflows", 0)
