"""Checkpoint folders that real DeepSpeed wrote, against what its own zero_to_fp32 made of them."""

import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fulmen as L
from fulmen.checkpoints.errors import CheckpointError
from fulmen.strategies import DeepSpeedStrategy
from fulmen.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from support import sharding
from support.matrix import Setup, assert_close
from support.models import deepspeed as models
from support.models.deepspeed_runs import FIXTURES, RESULTS, AsInLightning, Bare, config, loader


@pytest.mark.parametrize("name", RESULTS["losses"])
def test_the_weights_are_deepspeeds(name):
    expected = load_file(FIXTURES / f"{name}.safetensors")
    weights = L.load_checkpoint(FIXTURES / name)["state_dict"]
    module = AsInLightning() if name.startswith("lightning") else Bare()
    if name == "stage_1":  # DeepSpeed's own script loses the frozen weights of this stage.
        expected |= module.frozen.state_dict(prefix="frozen.")
    assert weights.keys() == module.state_dict().keys()
    assert_close(weights, expected, 0)
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32, torch.int64}


def test_conversion_gives_one_file_that_torch_opens():
    returned = convert_zero_checkpoint_to_fp32_state_dict(FIXTURES / "lightning_3.ckpt", "one.pt", "checkpoint")
    weights = torch.load("one.pt", weights_only=True)["state_dict"]
    assert_close(weights, load_file(FIXTURES / "lightning_3.ckpt.safetensors"), 0)
    assert weights["network.head.weight"].data_ptr() == weights["network.embedding.weight"].data_ptr()
    assert "optimizer_states" not in returned
    for path in ("one.pt", FIXTURES / "lightning_2.ckpt"):
        assert AsInLightning.load_from_checkpoint(path).hparams.label == "saved"
    convert_zero_checkpoint_to_fp32_state_dict("one.pt", "again.pt")
    assert_close(L.load_checkpoint("again.pt")["state_dict"], weights, 0)


def goes_on_as_deepspeed_did(setup):
    for name, strategy in (("lightning_2.ckpt", "deepspeed_stage_3"), ("lightning_3.ckpt", "deepspeed_stage_2")):
        module, trainer = AsInLightning(), setup.trainer(strategy=strategy, max_epochs=3)
        trainer.fit(module, loader(2), ckpt_path=FIXTURES / name)
        assert_close(module.losses, RESULTS["losses"][name][trainer.global_rank][8:])
    for name in ("stage_0", "stage_1", "stage_2", "stage_3"):
        module, trainer = Bare(), setup.trainer(strategy=DeepSpeedStrategy(config=config()), max_epochs=-1, max_steps=8)
        trainer.fit(module, loader(skipped=models.SAVED_AFTER), ckpt_path=FIXTURES / name)
        assert_close(module.losses, RESULTS["losses"][name][trainer.global_rank][2 * models.SAVED_AFTER :])


def test_a_fit_goes_on_from_a_folder():
    sharding.run_checks(Setup("auto", 2), [goes_on_as_deepspeed_did])


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_objects_are_loaded_only_on_trust():
    shutil.copytree(FIXTURES / "lightning_2.ckpt", "copy")
    file = "copy/checkpoint/mp_rank_00_model_states.pt"
    content = torch.load(file)
    content["hyper_parameters"] |= {"share": Fraction(1, 3), "call": Touches()}
    torch.save(content, file)
    with pytest.warns(UserWarning, match="is left out"):
        assert L.load_checkpoint("copy")["hyper_parameters"] == {"label": "saved"}
    assert not Path("touched").exists()
    assert L.load_checkpoint("copy", weights_only=False)["hyper_parameters"]["share"] == Fraction(1, 3)


def test_a_missing_or_damaged_file_is_named():
    shutil.copytree(FIXTURES / "stage_3", "copy")
    file = Path("copy/global_step4/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    last_value = L.load_checkpoint("copy")["state_dict"]["embedding.weight"][-1, -1].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(last_value, bytes(4)))
    with pytest.raises(CheckpointError, match=r"zero_pp_rank_1.*checksum"):
        L.load_checkpoint("copy")
    file.unlink()
    with pytest.raises(CheckpointError, match="written by 2 rank"):
        L.load_checkpoint("copy")
    file.with_name("mp_rank_01_model_states.pt").touch()
    with pytest.raises(CheckpointError, match="split by tensors"):
        L.load_checkpoint("copy")
