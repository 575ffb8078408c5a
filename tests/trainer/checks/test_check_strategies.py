"""`Trainer.check` under every strategy, on several ranks, and as a command."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.jobs import QUICK_IMPORTS
from support.matrix import Setup, setups, weights
from support.models import mistakes
from support.models.mistakes import Ordinary, Validated, loader
from support.paths import EXAMPLES
from support.ranks import run_ranks


def ordinary_then_fit(setup, options):
    results = []
    for checks in (True, False):
        L.seed_everything(0, verbose=False)
        model, trainer = Validated(), setup.trainer(max_epochs=2, gradient_clip_val=1.0, **options)
        if checks:
            report = trainer.check(model, loader(100, shuffle=True), loader(16), verbose=False)
        trainer.fit(model, loader(40, shuffle=True), loader(16))
        results.append(weights(trainer))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return report


def assert_clean(reports, setup):
    assert all(report == reports[0] for report in reports)
    findings = [finding for finding in reports[0].findings if "BatchNorm layer" not in finding.message]
    assert not findings and not reports[0].not_checked, reports[0]
    assert ("equals a plain device" in str(reports[0])) == (setup.strategy != "auto")


@setups(1, 2, strategies=["disk", "fsdp", "tensor_sharded"])
def test_an_ordinary_module_passes_and_fit_is_unchanged(setup):
    assert_clean(setup.run(ordinary_then_fit, {}), setup)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("setup", "options"),
    [
        (Setup("fsdp", 2), {"precision": "bf16-mixed"}),
        (Setup("zero2", 2), {"precision": "bf16-true", "accumulate_grad_batches": 2}),
        (Setup("zero2", 3), {"global_batch_size": 32}),
    ],
    ids=str,
)
def test_other_settings_raise_no_false_alarm(setup, options):
    assert_clean(setup.run(ordinary_then_fit, options), setup)


class FailsOnOneRank(Ordinary):
    def loss(self, x, y):
        if self.global_rank == 1 and self.global_step == 1:
            raise KeyError("planted")
        return super().loss(x, y)


class ManualFailsOnOneRank(mistakes.Manual, FailsOnOneRank):
    pass


class SavesOnOneRank(Ordinary):
    def validation_step(self, batch, batch_idx):
        if self.global_rank == 0:
            torch.save(batch, "batch.pt")
        self.log("val_loss", self.loss(*batch))


def several_mistakes(setup):
    def check(model, data=None, **options):
        return setup.trainer(**options).check(model, loader() if data is None else data, verbose=False)

    reports = {
        kind.__name__: check(kind())
        for kind in (
            *(FailsOnOneRank, ManualFailsOnOneRank, mistakes.RankDependent, mistakes.SummedLoss),
            *(mistakes.Manual, mistakes.ContrastiveOverRanks),
        )
    }
    reports["writes"] = setup.trainer().check(SavesOnOneRank(), loader(), loader(16), verbose=False)
    reports["unsplit"] = check(Ordinary(), DataLoader(mistakes.Unsplit(), batch_size=8), max_steps=20)
    reports["own strategy"] = check(Ordinary(), strategy=mistakes.SumsGradients())
    return reports


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_mistakes_that_need_several_ranks(strategy):
    reports, others = Setup(strategy, 2).run(several_mistakes)
    assert reports == others
    errors = {name: [finding.message for finding in report.errors] for name, report in reports.items()}
    expected = {
        "FailsOnOneRank": "On rank 1: training_step raised",
        "ManualFailsOnOneRank": "KeyError: 'planted'",
        "RankDependent": "In optimizer step 1, the gradient of head.weight differs",
        "SummedLoss": "the gradient of blocks.0.linear.weight, like all others, is 1/2",
        "unsplit": "Ranks 0 and 1 get the same data",
        "own strategy": "blocks.0.linear.weight differs from a plain device's by 100%, and is 2 times as large",
    }
    for name, messages in errors.items():
        assert [expected[name] in message for message in messages] == [True] if name in expected else not messages, (
            reports[name]
        )
    assert "equals a plain device" in str(reports["Manual"])
    assert "validation_step, since it would write" in str(reports["writes"]) and not Path("batch.pt").exists()
    assert "uses the other ranks' batches" in str(reports["ContrastiveOverRanks"])


SCRIPT = f"""{QUICK_IMPORTS}
import sys
import fulmen as L
from support.models.mistakes import Ordinary, loader

L.seed_everything(0)
model = Ordinary()
trainer = L.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, logger=False)
if sys.argv[2] == "checked":
    assert trainer.check(model, loader(shuffle=True)).ok
trainer.fit(model, loader(shuffle=True))
trainer.save_checkpoint(sys.argv[2] + ".ckpt")
"""


@pytest.fixture
def path_with_support(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


def check_example(name, *arguments):
    def check(trainer, *args):
        sys.exit(trainer.check(*args, verbose=False))

    L.Trainer.fit, sys.argv = check, [name, *arguments]  # This process ends with the test.
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return ending.value.code


@pytest.mark.thorough
def test_the_tensor_parallel_example_passes():
    report = run_ranks(4, check_example, "tensor_parallel.py", "--sequence-parallel", timeout=230)[0]
    assert not report.findings and not report.not_checked, report


@pytest.mark.thorough
def test_in_a_script_that_starts_its_own_ranks(start, path_with_support):
    Path("train.py").write_text(SCRIPT)
    start("train.py", "ddp_fork", "alone").finish()
    for strategy in ("ddp", "ddp_fork"):
        assert start("train.py", strategy, "checked").finish().count("Check passed") == 1
        checked, alone = (torch.load(f"{name}.ckpt")["state_dict"] for name in ("checked", "alone"))
        torch.testing.assert_close(checked, alone, rtol=0, atol=0)


MODULES = """
from support.models import mistakes

class Good(mistakes.Ordinary):
    def train_dataloader(self):
        return mistakes.loader()

class Bad(Good, mistakes.NoReturn):
    pass
"""


def test_the_command_fails_on_an_error(monkeypatch, capsys):
    from fulmen.cli.main import main

    Path("checked_modules.py").write_text(MODULES)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("run.yaml").write_text("model: checked_modules.Good\ntrainer: {max_epochs: 1, accelerator: cpu}\n")
    main(["check", "--config", "run.yaml"])
    assert "Check passed: 0 errors, 0 warnings." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--config", "run.yaml", "--model", "checked_modules.Bad"])
    assert "returned no loss" in capsys.readouterr().out
    assert sorted(path.name for path in Path().iterdir()) == ["checked_modules.py", "run.yaml"]


@pytest.mark.thorough
def test_the_command_on_two_ranks_prints_once(start, path_with_support):
    Path("checked_modules.py").write_text(MODULES)
    arguments = ["--model", "checked_modules.Bad", "--trainer.devices", "2", "--trainer.accelerator", "cpu"]
    output = start("-m", "fulmen", "check", *arguments, "--trainer.max_epochs", "1").finish(succeeds=False)
    assert output.count("returned no loss") == 1 and output.endswith("Check failed: 1 error, 0 warnings.\n")
