"""DeepSpeed's settings, against what real DeepSpeed did with them. write_fixtures.py has recorded that."""

import inspect
import pickle

import pytest
import torch

import fulmen as L
from fulmen.strategies import DeepSpeedStrategy
from fulmen.strategies.deepspeed import schedules
from support import sharding
from support.matrix import Setup, assert_close
from support.models import deepspeed as models
from support.models.deepspeed_runs import FIXTURES, RESULTS, AsInLightning, Bare, config, loader
from support.ranks import run_ranks

ONE, TWO = Setup("auto", 1), Setup("auto", 2)


def losses_under(setup, given, **options):
    module = Bare()
    trainer = setup.trainer(strategy=DeepSpeedStrategy(config=given), **options)
    trainer.fit(module, loader())
    return module.losses, trainer


def gives_deepspeeds_losses(setup):
    for stage, label in enumerate(["ddp", "zero1", "zero2", "fsdp"]):
        losses, trainer = losses_under(setup, FIXTURES / "ds_config.json" if stage == 2 else config(stage))
        assert trainer.strategy.label == label
        assert_close(losses, RESULTS["losses"][f"stage_{stage}"][trainer.global_rank])
    losses, trainer = losses_under(setup, config(bf16={"enabled": "auto"}), precision="bf16-mixed")
    assert (trainer.strategy.label, trainer.precision) == ("zero2 with masters", "bf16-true")
    assert_close(losses, RESULTS["losses"]["stage_2_bf16"][trainer.global_rank], 5e-3)


def names_give_a_plain_loops_weights(setup):
    labels = {"": "zero2", "_stage_1": "zero1", "_stage_2": "zero2", "_stage_3": "fsdp"}
    labels |= {f"{name}_offload": f"{label}_offload" for name, label in labels.items() if name}
    for name, label in labels.items():
        trainer, *_ = sharding.compare(setup, sharding.Net, strategy=f"deepspeed{name}", rounds=2)
        assert isinstance(trainer.strategy, DeepSpeedStrategy)
        assert trainer.strategy.label == label
    with pytest.raises(ValueError, match="'nvme' runs on one device"):
        setup.trainer(strategy="deepspeed_stage_3_offload_nvme")


@pytest.mark.parametrize(
    "check", [gives_deepspeeds_losses, pytest.param(names_give_a_plain_loops_weights, marks=pytest.mark.thorough)]
)
def test_on_two_ranks(check):
    sharding.run_checks(TWO, [check])


@pytest.mark.parametrize("number", range(len(models.SCHEDULES)))
def test_schedules_give_deepspeeds_rates(number):
    name, arguments = models.SCHEDULES[number]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = getattr(schedules, name)(optimizer, **arguments)
    for rate in RESULTS["rates"][number]:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        optimizer.step()
        scheduler.step()


def test_a_group_that_is_added_later_keeps_its_rate():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = schedules.WarmupLR(optimizer, warmup_num_steps=4, warmup_type="linear")
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.1})
    for _ in range(3):
        optimizer.step()
        schedule.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.1]


def follows_deepspeeds_loss_scales(setup):
    class Overflowing(Bare):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e30 if models.OVERFLOWS[batch_idx] else 1e-3)

        def on_train_batch_end(self, *args):
            scales.append(self.trainer.scaler.get_scale())

    for section, expected in zip(models.LOSS_SCALES, RESULTS["loss_scales"], strict=True):
        scales = []
        given = config(fp16={"enabled": True, **section}, train_batch_size="auto")
        trainer = setup.trainer(strategy=DeepSpeedStrategy(config=given), max_steps=len(expected))
        trainer.fit(Overflowing(), loader(9))
        assert scales == expected


def takes_auto_from_the_script(setup):
    class Module(Bare):
        def configure_optimizers(self):
            trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
            return torch.optim.AdamW(trained, lr=0.05, betas=(0.8, 0.99), weight_decay=0.1, eps=1.0)

    given = config(train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto", gradient_clipping="auto")
    given["optimizer"]["params"] |= dict.fromkeys(("lr", "betas", "weight_decay"), "auto")
    given["scheduler"]["params"] |= dict.fromkeys(("warmup_max_lr", "total_num_steps"), "auto")
    module = Module()
    trainer = setup.trainer(strategy=DeepSpeedStrategy(config=given), gradient_clip_val=0.3)
    trainer.fit(module, loader(10))
    assert trainer.accumulate_grad_batches == 4
    by_rank = RESULTS["losses"]["stage_2"]
    assert_close(module.losses[:32], [loss for pair in zip(*by_rank, strict=True) for loss in pair])


def offloads_to_disk(setup):
    devices = {"offload_optimizer_device": "nvme", "offload_params_device": "nvme", "nvme_path": "fast"}
    strategy = DeepSpeedStrategy(stage=3, offload_optimizer=True, offload_parameters=True, **devices)
    sharding.compare(setup, sharding.Net, strategy=strategy)
    assert strategy.offloading.folder.name == "fast"


def reads_a_config_that_the_script_changes(setup):
    trainer = setup.trainer(strategy="deepspeed")
    trainer.strategy.config["zero_optimization"] |= {"stage": 1, "reduce_bucket_size": 1000}
    trainer.strategy.config["gradient_clipping"] = 0.5
    trainer.fit(AsInLightning(), loader(1))
    strategy = pickle.loads(pickle.dumps(trainer.strategy))
    assert (strategy.label, strategy.sharding.bucket_bytes, trainer.gradient_clip_val) == ("zero1", 4000, 0.5)


def sets_its_optimizers_up_again(setup):
    class Module(AsInLightning):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)
            optimizers.append(self.trainer.optimizers[0])

    optimizers = []
    setup.trainer(strategy="deepspeed", max_epochs=2).fit(Module(), loader(1))
    assert optimizers[0] is not optimizers[1]


def refuses_what_shows_in_a_run(setup):
    with pytest.raises(ValueError, match="with batches of 4"):
        setup.trainer(strategy=DeepSpeedStrategy(config=config())).fit(
            Bare(), torch.utils.data.DataLoader(models.tokens(), 4)
        )
    for section, kind, params, message in [
        ("optimizer", "Adam", {"betas": [0.9]}, "cannot be built from optimizer.params"),
        ("optimizer", "Adam", {"lr": "auto"}, "come from configure_optimizers"),
        ("scheduler", "WarmupLR", {"warmup_max_lr": -1}, "warmup_max_lr=-1"),
        ("scheduler", "WarmupDecayLR", {"total_num_steps": -1}, "total_num_steps=-1"),
    ]:
        given = {"optimizer": {"type": "Adam"}, section: {"type": kind, "params": params}}
        with pytest.raises(ValueError, match=message):
            setup.trainer(strategy=DeepSpeedStrategy(config=given)).fit(Bare(), loader(1))
    network = models.Network()
    fabric = L.Fabric(accelerator="cpu", devices=1, strategy=DeepSpeedStrategy(config={"gradient_clipping": 1}))
    with pytest.raises(ValueError, match=r"gradient_clipping.*under Fabric"):
        fabric.setup(network, models.two_groups(network))


def test_on_one_rank():
    """In a process of its own, because even one rank starts a process group."""
    checks = [follows_deepspeeds_loss_scales, takes_auto_from_the_script, offloads_to_disk]
    checks += [reads_a_config_that_the_script_changes, sets_its_optimizers_up_again, refuses_what_shows_in_a_run]
    run_ranks(1, sharding.run_checks, ONE, checks)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"zero_optimisation": {}}, {}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"stage": 4}}, {}, "stage=4"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, {}, "zero_optimization.zero_quantized_weights"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}, {}, "Offload both"),
        ({"activation_checkpointing": {"partition_activations": True}}, {}, "partition_activations"),
        ({"managed_gradient_accumulation": False}, {}, "no managed_gradient_accumulation=False"),
        ({"tensorboard": {"enabled": True}}, {}, "Pass a logger"),
        ({"optimizer": {"type": "OneBitAdam"}}, {}, "'OneBitAdam'"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, {}, "params.bias_correction"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {}, "total_num_steps"),
        ({"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2}, {}, "train_batch_size=7"),
        ({"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 3}, "accumulate_grad_batches=3"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 2}, "gradient_clip_val=2"),
        ({"gradient_clipping": "1"}, {}, "gradient_clipping='1'"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}, "fp16.enabled=True"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "bf16.enabled=False"),
        ({"zero_optimization": {"stage": 2, "cpu_offload": "true"}}, {}, "cpu_offload='true'"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "3e-5"}}}, {}, "params.lr='3e-5' is text"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": "false"}}}, {}, "adam_w_mode='false' is text"),
        ({"scheduler": {"type": "WarmupLR", "params": "auto"}}, {}, "scheduler.params is 'auto'"),
        ("missing.json", {}, "missing.json"),
    ],
)
def test_refusals_name_the_setting(given, options, message):
    with pytest.raises(ValueError, match=message):
        TWO.trainer(strategy=DeepSpeedStrategy(config=given), **options)


def test_a_name_must_be_exact():
    with pytest.raises(ValueError, match="Did you mean 'deepspeed_stage_2_offload'"):
        TWO.trainer(strategy="deepspeed_stage_2_ofload")


@pytest.mark.thorough
def test_every_argument_of_lightnings_is_taken():
    theirs = pytest.importorskip("lightning.pytorch.strategies").DeepSpeedStrategy
    defaults = {name: parameter.default for name, parameter in inspect.signature(theirs).parameters.items()}
    strategy = DeepSpeedStrategy(**{name: value for name, value in defaults.items() if value is not None})
    assert TWO.trainer(strategy=strategy).strategy.label == "zero2"
