"""Code that would see only some of the gradients is named before the first step."""

import warnings

import fulmen as L
from support.matrix import setups
from support.sharding import Net, loader


class LogsNorm(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.norms = [parameter.grad.norm() for parameter in pl_module.parameters() if parameter.grad is not None]


def warnings_of_a_fit(setup):
    messages = []
    for has_readers in (False, True):
        module = Net()
        if has_readers:
            module.head.weight.register_post_accumulate_grad_hook(lambda parameter: None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            setup.trainer(callbacks=[LogsNorm()] if has_readers else []).fit(module, loader(setup, 1))
        messages.append(" ".join(str(warning.message) for warning in caught))
    return messages


@setups(2, thorough=["ddp-2", "fsdp-2"])
def test_readers_of_gradients_are_named(setup):
    without, with_readers = setup.run(warnings_of_a_fit)[0]
    assert "grad" not in without
    assert ("head.weight has a post-accumulate-grad hook" in with_readers) == (setup.strategy != "ddp")
    assert ("LogsNorm.on_before_optimizer_step reads" in with_readers) == (setup.strategy in ("zero2", "fsdp"))
