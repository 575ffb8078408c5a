"""Libraries that are built on Lightning give its numbers under `fulmen run`. They need the extra `libraries`."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

HERE = Path(__file__).parent
LIBRARIES = {
    "chemistry": "chemprop",
    "darts_models": "darts",
    "forecasting": "pytorch_forecasting",
    "graphs": "torch_geometric",
    "neural_forecast": "neuralforecast",
    "physics": "pina",
    "probabilistic": "gluonts",
    "search": "optuna_integration",
    "single_cells": "scvi",
    "tables": "pytorch_tabular",
}
OFFLINE = {"HF_HUB_OFFLINE": 1, "RAY_USAGE_STATS_ENABLED": 0, "WANDB_MODE": "disabled", "MPLBACKEND": "Agg"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_quick_start_gives_lightnings_numbers(name, start, monkeypatch, tmp_path):
    if importlib.util.find_spec(LIBRARIES[name]) is None:
        pytest.skip(f"needs {LIBRARIES[name]}")
    numbers = {}
    for side, command in {"fulmen": ["-m", "fulmen", "run"], "lightning": [HERE / "lightning_oracle.py"]}.items():
        (tmp_path / side).mkdir()
        monkeypatch.chdir(tmp_path / side)
        output = start(*command, HERE / "quick_starts" / f"{name}.py", **OFFLINE).finish(seconds=290)
        numbers[side] = json.loads(re.search(r"numbers (\[.*\])", output)[1])
        assert ("GPU available" in output) <= (side == "lightning")
    assert len(numbers["fulmen"]) >= 3
    assert numbers["fulmen"] == pytest.approx(numbers["lightning"], rel=1e-5, abs=1e-6)
