"""The CLI leaves jsonargparse and PyYAML as the rest of the process has set them."""

import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import yaml

from support.cli_models import Open, run

SCRIPT = """
import copy
import sys
from datetime import timedelta
from typing import Any

import jsonargparse
import yaml
from jsonargparse._optionals import _get_config_read_mode
from jsonargparse.typing import get_registered_type

import fulmen as L


class Net(L.Module):
    def __init__(self, extra: Any = None):
        super().__init__()


def shared_state():
    classes = [yaml.SafeLoader, yaml.Loader, yaml.CSafeLoader, yaml.SafeDumper, yaml.Dumper]
    tables = {
        (cls, name): {key: copy.copy(item) for key, item in getattr(cls, name).items()}
        for cls in classes
        for name in dir(cls)
        if name.startswith("yaml_")
    }
    handler = get_registered_type(timedelta)
    return tables, id(handler), dict(vars(handler)), _get_config_read_mode()


if sys.argv[1] == "fsspec":
    jsonargparse.set_parsing_settings(config_read_mode_fsspec_enabled=True)
before = shared_state()

from fulmen.cli import LightningCLI

assert shared_state() == before, "after the import"
arguments = ["--model.extra='1e-3'", "--trainer.max_time={hours: 2}", "--trainer.logger=false"]
cli = LightningCLI(Net, args=arguments, run=False)
assert shared_state() == before, "after building"
saved = yaml.safe_load(cli.parser.dump(cli.config, "yaml"))
assert (saved["model"]["extra"], saved["trainer"]["max_time"]) == ("1e-3", {"hours": 2})
assert shared_state() == before, "after saving"
try:
    LightningCLI(Net, args=["--no_such_key=1"], run=False)
except SystemExit:
    assert shared_state() == before, "after an error"
else:
    raise AssertionError("an unknown key was accepted")
"""


@pytest.fixture(autouse=True)
def fixed_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.mark.parametrize("read_mode", ["default", pytest.param("fsspec", marks=pytest.mark.thorough)])
def test_importing_and_using_the_cli_changes_no_shared_setting(read_mode):
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", read_mode], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_config_and_its_sections_may_be_on_another_file_system():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/configs/run.yaml": b"model: net.yaml", "/configs/net.yaml": b"lr: 0.25"})
    try:
        assert run("--config=memory://configs/run.yaml").model.hparams.lr == 0.25
    finally:
        memory.rm("/configs", recursive=True)


def test_the_parsed_config_holds_ordinary_text_that_stays_text():
    Path("run.yaml").write_text("model: {class_path: Open, init_args: {untyped: '007'}, dict_kwargs: {a: '1e-3'}}")
    cli = run("--config=run.yaml", model=Open, subclass_mode_model=True)
    assert type(cli.config.model.init_args.untyped) is type(cli.config.model.dict_kwargs["a"]) is str
    assert "!!python" not in yaml.dump(cli.config.model.as_dict())
    assert cli.parser.instantiate(cli.config).model.hparams == {"untyped": "007", "a": "1e-3"}
