"""`fulmen run` and `alias_lightning`, in real processes."""

import os
import socket
import sys
import sysconfig
from pathlib import Path

import pytest

import fulmen as L
from fulmen.cli.main import main
from fulmen.compat.alias import FOLDER
from support.paths import ROOT

IS_ALIASED = """
import importlib.metadata, pickle, sys
import lightning, lightning.pytorch as pl, pytorch_lightning, lightning_fabric
from lightning.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from lightning_utilities.core.imports import RequirementCache
import fulmen

assert lightning.Trainer is pl.Trainer is pytorch_lightning.trainer.trainer.Trainer is fulmen.Trainer
assert lightning_fabric.Fabric is lightning.fabric.Fabric is lightning.Fabric is fulmen.Fabric
assert type(pickle.loads(pickle.dumps(ModelCheckpoint()))) is fulmen.callbacks.ModelCheckpoint
assert pickle.loads(b"cpytorch_lightning.utilities.parsing\\nAttributeDict\\n.") is fulmen.utilities.AttributeDict
assert {module.__version__ for module in (lightning, pl, pytorch_lightning, lightning_fabric)} == {"2.6.6"}
assert fulmen.__version__ != "2.6.6"
for name in ("lightning", "pytorch-lightning", "lightning-fabric"):
    assert "Fulmen" in importlib.metadata.metadata(name)["Summary"] and RequirementCache(f"{name}>=2.2,<3")
"""

TRAINS = """
import os, sys
import lightning as L
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert L.Trainer.__module__ == "fulmen.trainer" and torch.utils.data.get_worker_info()
        return torch.ones(32)

if __name__ == "__main__":
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, limit_val_batches=0)
    trainer.fit(BoringModel(), torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=sys.argv[2]))
    print(f"rank {trainer.global_rank} took {trainer.global_step} steps in {type(trainer).__module__}")
"""


def test_a_script_runs_as_under_python_where_lightning_is_not_installed(start):
    Path("packages").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "lightning" not in path.name or "utilities" in path.name:
            Path("packages", path.name).symlink_to(path)
    Path("my folder").mkdir()
    Path("my folder/beside.py").write_text("import sys; assert 'torch' not in sys.modules and sys.flags.no_site")
    Path("my folder/train.py").write_text(f"import beside\n{IS_ALIASED}\nprint(__name__, sys.argv); sys.exit(7)")
    paths = f"{ROOT / '.src'}{os.pathsep}{Path.cwd() / 'packages'}"
    job = start("-S", "-m", "fulmen", "run", "my folder/train.py", "--help", "a b", "$HOME", PYTHONPATH=paths)
    assert "__main__ ['my folder/train.py', '--help', 'a b', '$HOME']" in job.finish(succeeds=False)
    assert job.process.returncode == 7


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "first_lines"),
    [
        ("-m fulmen run -m train ddp spawn", ""),
        ("-m torch.distributed.run --nproc-per-node=2 --master-port={port} -m fulmen run train.py ddp fork", ""),
        ("train.py ddp_spawn fork", "import fulmen; fulmen.alias_lightning()"),
    ],
    ids=["copies-and-spawned-loader", "torchrun", "spawned-ranks"],
)
def test_the_alias_holds_in_other_processes(start, command, first_lines):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    Path("train.py").write_text(first_lines + TRAINS)
    output = start(*command.format(port=port).split()).finish()
    assert "rank 0 took 2 steps in fulmen.trainer" in output
    assert "ddp_spawn" in command or "rank 1 took 2 steps in fulmen.trainer" in output


def test_the_call_in_a_script(start):
    script = f"""
import importlib.util, logging, subprocess, sys
import fulmen
assert "on_path" not in getattr(importlib.util.find_spec("lightning"), "origin", "")
fulmen.alias_lightning()
{IS_ALIASED}
fulmen.alias_lightning()
pl.seed_everything(1)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
pl.seed_everything(2)
subprocess.run([sys.executable, "-c", "import importlib.util as u; print(u.find_spec('lightning').origin)"])
"""
    output = start("-c", script).finish()
    assert "Seed: 1" in output and "Seed: 2" not in output
    assert os.path.join(FOLDER, "lightning.py") in output


def test_the_call_comes_too_late_once_lightning_is_imported():
    pytest.importorskip("lightning")
    with pytest.raises(ValueError, match=r"lightning is already imported.*fulmen run"):
        L.alias_lightning()
    assert FOLDER not in sys.path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["-I", "train.py"], "PYTHONPATH"),
        (["-X", "dev", "-uE", "train.py"], "PYTHONPATH"),
        (["train.ipynb"], "alias_lightning"),
        (["sh", "train.sh"], "sh is a command"),
    ],
)
def test_a_command_that_cannot_work_says_why(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["run", *arguments])
