"""The `fulmen` command, the GPT's config, and the code in docs/cli.md."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fulmen as L
from fulmen.cli.main import main
from support.cli_models import QUIET, Data, Net, plain_loop
from support.matrix import assert_close
from support.paths import ROOT

CONFIG = """
model: {class_path: support.cli_models.Net}
data: {class_path: support.cli_models.Data}
trainer: {accelerator: cpu, max_epochs: 1, enable_progress_bar: false, logger: false}
"""


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(params=[False, True], ids=["file", "folder"])
def averages(request):
    """Writes run.ckpt, and returns its averaged weights."""
    torch.manual_seed(0)
    model, ema = Net(note="Blåbær"), L.callbacks.EMA(decay=0.5)
    trainer = L.Trainer(**QUIET, callbacks=[ema])
    trainer.fit(model, Data())
    trainer.save_checkpoint("run.ckpt", sharded=request.param)
    with ema.averaged():
        return {name: value.clone() for name, value in model.state_dict().items()}


def test_inspect(averages, capsys):
    main(["inspect", "run.ckpt"])
    rows = dict(re.findall(r"^ *(\S.*?)  +(.*)$", capsys.readouterr().out, flags=re.MULTILINE))
    assert rows["Weights"] == rows["Average 'ema'"] == "26 values in 4 tensors, 104 bytes, float32"
    assert (rows["Step"], rows["lr"], rows["note"]) == ("6", "0.1", "'Blåbær'")
    assert rows["Optimizer"] == "no tensors; lr 0.1"
    assert ("folder" in rows["Checkpoint"]) == Path("run.ckpt").is_dir()


def test_a_checkpoint_of_fabrics_is_listed_and_loads_after_an_export(capsys):
    fabric, net = L.Fabric(accelerator="cpu", strategy=L.strategies.OffloadStrategy(".")), torch.nn.Linear(2, 1)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    fabric.save("own.ckpt", {"model": model, "optimizer": optimizer, "step": 3, "callbacks": ["mine"]})
    main(["inspect", "own.ckpt"])
    assert "'model', 'optimizer', 'step'" in (text := capsys.readouterr().out) and "nothing to resume" not in text
    main(["export", "own.ckpt", "whole.ckpt"])
    assert fabric.load("whole.ckpt", {"model": model, "optimizer": optimizer}) == {"step": 3, "callbacks": ["mine"]}
    fabric.teardown()


def test_export(averages):
    live = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    main(["export", "run.ckpt", "out.safetensors"])
    assert_close(load_file("out.safetensors"), live)
    with pytest.raises(SystemExit, match=r"exists.*--overwrite"):
        main(["export", "run.ckpt", "out.safetensors", "--ema"])
    main(["export", "run.ckpt", "out.safetensors", "--ema", "--overwrite"])
    assert_close(load_file("out.safetensors"), averages)
    main(["export", "run.ckpt", "out.ckpt", "--ema=ema"])
    assert_close(dict(Net.load_from_checkpoint("out.ckpt").state_dict()), averages)
    with pytest.raises(SystemExit, match="Did you mean 'ema'"):
        main(["export", "run.ckpt", "other.ckpt", "--ema=emma"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.ckpt"], "no checkpoint at .*absent.ckpt"),
        (["inspect", "text.ckpt"], "text.ckpt is empty, cut short or no checkpoint"),
        (["inspect", "objects.ckpt"], "would run code.*--weights_only=false"),
        (["export", "objects.ckpt", "out.onnx"], "End it in .ckpt or .safetensors"),
        (["fit", "--model=support.cli_models.Net", "--trainer.strategy=dpp"], "strategy='dpp' is not known"),
    ],
)
def test_errors_are_one_message(arguments, message):
    Path("text.ckpt").write_text("hello")
    torch.save({"state_dict": {}, "hyper_parameters": {"loss": torch.nn.L1Loss()}}, "objects.ckpt")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(arguments)


def test_inspect_reads_objects_if_it_is_told_to(capsys):
    torch.save({"state_dict": {}, "hyper_parameters": {"loss": torch.nn.L1Loss()}}, "objects.ckpt")
    main(["inspect", "objects.ckpt", "--weights_only=false"])
    assert "L1Loss()" in capsys.readouterr().out


def test_predict_saves_through_a_callback_or_warns():
    Path("run.yaml").write_text(CONFIG)
    with pytest.warns(UserWarning, match="Unless predict_step saves its results"):
        main(["predict", "-c", "run.yaml"])
    main(["predict", "-c", "run.yaml", "--trainer.callbacks+=SaveLogits", "--trainer.callbacks.dirpath=out"])
    torch.manual_seed(0)
    expected = Net().layers(Data().train_dataloader().dataset.tensors[0])
    assert_close(L.callbacks.load_activations("out")["logits"][:], expected)


def test_the_command_starts_its_own_processes():
    Path("run.yaml").write_text(CONFIG.replace("support.cli_models.Net", "mine.Mine"))
    Path("mine.py").write_text("import support.cli_models\nclass Mine(support.cli_models.Net): ...")
    command = [sys.executable, "-m", "fulmen", "fit", "--config", "run.yaml", "--trainer.devices=2"]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True, timeout=120)
    [saved] = Path("checkpoints").iterdir()
    expected = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.1), batch_size=8)
    assert_close(dict(L.load_checkpoint(saved)["state_dict"]), expected)
    assert [path.name for path in Path().glob("config*")] == ["config.yaml"]


def test_without_jsonargparse_only_configs_are_refused(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("fulmen.cli")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "jsonargparse", None)  # how Python marks a module as absent
    command = runpy.run_module("fulmen.cli.main")["main"]
    torch.save({"state_dict": {"w": torch.ones(2)}}, "run.ckpt")
    command(["inspect", "run.ckpt"])
    assert "2 values" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="need jsonargparse"):
        command(["fit"])


def test_the_gpts_config_is_the_run_of_its_script(monkeypatch):
    Path("text.txt").write_text("Blåbær på fjellet.\n" * 100, "utf-8")
    options = {"text": "text.txt", "layers": 1, "width": 32}
    script = [f"--{name}={value}" for name, value in {**options, "max-steps": 6, "accelerator": "cpu"}.items()]
    monkeypatch.setattr(sys, "argv", ["gpt.py", *script])
    runpy.run_path(str(ROOT / "examples/gpt.py"), run_name="__main__")

    sys.path.insert(0, str(ROOT))
    overrides = [f"--model.{name}={value}" for name, value in options.items()]
    overrides += ["--trainer.max_steps=6", "--trainer.accelerator=cpu"]
    main(["fit", "--config", str(ROOT / "examples/gpt.yaml"), *overrides])
    ours = L.load_checkpoint("lightning_logs/version_1/checkpoints/last.ckpt")
    assert_close(ours["state_dict"], L.load_checkpoint("lightning_logs/version_0/final.ckpt")["state_dict"])


def test_the_manual_runs(monkeypatch, capsys):
    """A block that begins with a file's name is saved under it, and each shell line is run."""
    page = (ROOT / "docs/cli.md").read_text("utf-8")
    sys.path.insert(0, os.getcwd())
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE):
        if language in ("python", "yaml"):
            Path(re.match(r"# (\S+)\n", code)[1]).write_text(code, "utf-8")
        for line in code.splitlines() if language == "bash" else []:
            program, *arguments = shlex.split(line, comments=True)
            monkeypatch.setattr(sys, "argv", arguments if program == "python" else [program, *arguments])
            try:
                runpy.run_path(arguments[0], run_name="__main__") if program == "python" else main()
            except SystemExit as end:
                assert not end.code, line + capsys.readouterr().err
        if language == "text":  # what the block before it printed
            printed = capsys.readouterr().out
            exact = [line for line in code.splitlines() if not re.search("Checkpoint|val_loss", line)]
            assert set(exact) <= set(printed.splitlines()), printed
    del sys.modules["project"]
    assert load_file("averaged.safetensors").keys() == {"layer.weight", "layer.bias"}
