"""The loss scale while it stays on the device."""

import pickle

import torch

from fulmen.strategies.comm.group import Group
from fulmen.strategies.engine.scaler import AreFinite, LossScaler
from support.models.device import OVERFLOWS, STEPS, Stack, global_batches, plain_loop
from support.simulated_device import OnSimulatedDevice, ledger, on_simulated_device


def follow_grad_scaler(device):
    ours, theirs = LossScaler(), torch.amp.GradScaler("cpu")
    for scaler in (ours, theirs):
        scaler.load_state_dict({**theirs.state_dict(), "_growth_tracker": 1998})
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for value in (1.0, 1.0, 1.0, torch.inf, torch.nan, 1.0):
        weight.grad = torch.full((1,), value)
        theirs.scale(weight)
        theirs.step(optimizer)
        theirs.update()
        ledger.waits.clear()
        ours.update(AreFinite([torch.full((1,), value, device=device)], Group(), device))
        assert not ledger.waits
        assert ours.state_dict().items() <= theirs.state_dict().items()
    return ours.get_scale()


def test_it_grows_and_shrinks_as_grad_scalers_does():
    assert on_simulated_device(follow_grad_scaler) == 2.0**15


class Momentum(Stack):
    """Fused SGD would leave its momentum uninitialised after an overflow in its first step."""

    def configure_optimizers(self):
        self.calls = []
        optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.5, fused=True)
        if self.fused == "with a hook":
            optimizer.register_step_post_hook(lambda *_: self.calls.append(1))
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}}


def fit(setup, module, **options):
    trainer = setup.trainer(**{"precision": "16-mixed", "gradient_clip_val": 0.05, **options})
    trainer.fit(module, torch.utils.data.DataLoader(global_batches("16-mixed", 2).flatten(0, 1), 2))
    return trainer


def skip_with_state_and_hooks(setup):
    expected = plain_loop(Stack(fused=False, schedules=False), "16-mixed", 2)
    for kind in ("plain", "with a hook"):
        module = Momentum(fused=kind)
        trainer = fit(setup, module)
        torch.testing.assert_close(module.state_dict(), expected[0], rtol=0, atol=1e-3)
        assert pickle.loads(pickle.dumps(trainer.scaler)).get_scale() == expected[2]
    assert len(module.calls) == STEPS - len(OVERFLOWS)


def test_a_skipped_step_makes_no_state_and_calls_no_hook():
    OnSimulatedDevice("auto", 1).run(skip_with_state_and_hooks)
