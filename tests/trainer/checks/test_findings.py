"""A check yields every finding, and raises nothing."""

import pytest

import fulmen as L
from fulmen.checks import arguments
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_hooks
from fulmen.strategies.errors import ConfigurationError


@pytest.fixture
def trainer():
    return L.Trainer(accelerator="cpu", barebones=True)


def test_every_wrong_argument_is_found_and_the_first_is_raised(trainer):
    assert list(arguments.check(trainer)) == []
    trainer.min_steps = -1
    trainer.gradient_clip_algorithm = "nrom"
    findings = list(arguments.check(trainer))
    assert [finding.remedy for finding in findings] == ["Give a whole number, 0 or more.", "Did you mean 'norm'?"]
    with pytest.raises(ConfigurationError, match=r"^min_steps=-1 is not valid\. Give a whole number, 0 or more\.$"):
        enforce(findings)


def test_every_wrong_hook_is_found(trainer):
    class Outdated(L.Module):
        def test_epoch_end(self, outputs):
            pass

        def training_step(self, batch, batch_idx, optimizer_idx):
            pass

    trainer.lightning_module = Outdated()
    trainer.state.fn = "fit"
    hook = "test_epoch_end"  # Written after a dot in this file, it would count as called.
    assert [(finding.level, finding.message) for finding in check_hooks(trainer)] == [
        ("warning", f"Outdated.{hook} is not a hook, and nothing calls it."),
        ("error", "training_step takes 'optimizer_idx', which Fulmen does not pass."),
        ("error", "fit needs configure_optimizers, which Outdated does not define."),
    ]
