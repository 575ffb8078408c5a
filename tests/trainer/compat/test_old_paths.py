"""The table of old module paths, and the names that are imported on first use."""

import importlib
import subprocess
import sys
from importlib.machinery import PathFinder

import pytest

import fulmen as L
from fulmen import cli
from fulmen.compat.old_pickles import MOVED


@pytest.mark.parametrize("name", MOVED)
def test_every_row_leads_to_something_and_is_for_a_module_that_is_gone(name):
    module = importlib.import_module(name)
    assert all(callable(getattr(module, attribute)) for attribute in MOVED[name])
    package = importlib.import_module(name.rpartition(".")[0])
    assert PathFinder.find_spec(name, package.__path__) is None


def test_a_name_that_is_not_in_the_table_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("fulmen.no_such_module")
    assert not hasattr(L, "NoSuchClass") and not hasattr(cli, "NoSuchClass")


def test_the_leaves_are_imported_on_first_use():
    script = """
import sys
import fulmen as L
assert [name for name in sys.modules if name.startswith(("fulmen.fabric", "fulmen.planner", "fulmen.cli"))] == []
unused = ("callbacks.optional", "callbacks.rows.reader", "callbacks.ema", "compat.", "loggers.wandb", "strategies.fsdp")
assert [name for name in sys.modules if name.removeprefix("fulmen.").startswith(unused)] == []
assert "Fabric" in dir(L) and L.fabric.Fabric is L.Fabric
import fulmen.cli.main
assert "jsonargparse" not in sys.modules
import jsonargparse, fulmen.fabric.loggers
fulmen.fabric.loggers.CSVLogger
parser = jsonargparse.ArgumentParser()
parser.add_class_arguments(L.Trainer, "trainer")
names = ["callbacks+=Timer", "logger+=MLFlowLogger", "logger+=CSVLogger", "logger.save_dir=."]
config = parser.parse_args([f"--trainer.{name}" for name in (*names, 'strategy={"class_path": "FSDPStrategy"}')])
assert config.trainer.callbacks[0].class_path.endswith(".Timer")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_linked_scheduler_is_named_by_its_public_path():
    parser = cli.LightningArgumentParser()
    parser.add_argument("--linked", type=dict)
    parser.add_lr_scheduler_args(cli.ReduceLROnPlateau, link_to="linked")
    cli.LightningCLI.link_optimizers_and_lr_schedulers(parser)
    config = parser.parse(["--lr_scheduler.monitor=loss"])
    assert config.linked["class_path"] == "fulmen.cli.ReduceLROnPlateau"
