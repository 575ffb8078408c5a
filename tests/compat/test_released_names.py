"""Import paths, parameter names and defaults. New optional parameters may be added."""

import json
import pkgutil
from datetime import timedelta

import pytest
from compat_models import FIXTURES
from compat_signatures import VARIADIC, parameters

import fulmen as L
from fulmen.strategies import DDPStrategy, FSDPStrategy, OffloadStrategy, ShardedStrategy, Strategy
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.errors import ConfigurationError

SIGNATURES = json.loads((FIXTURES / "signatures.json").read_text())
NAMES = {
    "fulmen": "Callback DataModule Fabric LightningDataModule LightningModule Module Trainer export_checkpoint "
    "load_checkpoint seed_everything callbacks.EMA loggers.Logger strategies.Strategy utilities.rank_zero_only "
    "pytorch.callbacks.ModelCheckpoint",
    "fulmen.callbacks": "BasePredictionWriter Callback EMA EMAWeightAveraging EarlyStopping LearningRateMonitor "
    "ModelCheckpoint ModelSummary SaveActivations SaveLogits TQDMProgressBar ThroughputMonitor WeightAveraging "
    "averaged_state_dict load_activations",
    "fulmen.cli": "LightningCLI LRSchedulerCallable OptimizerCallable ReduceLROnPlateau SaveConfigCallback "
    "instantiate_class",
    "fulmen.fabric": "Fabric",
    "fulmen.loggers": "CSVLogger Logger TensorBoardLogger WandbLogger",
    "fulmen.strategies": "DDPStrategy FSDPStrategy OffloadStrategy ShardedStrategy Strategy",
    "fulmen.strategies.distributed": "DistributedStrategy",
    "fulmen.strategies.errors": "ConfigurationError",
    "fulmen.utilities": "rank_zero_info rank_zero_only rank_zero_warn",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_documented_names_import(module):
    assert [name for name in NAMES[module].split() if not callable(pkgutil.resolve_name(f"{module}:{name}"))] == []


def test_other_names_for_one_class():
    assert (L.LightningModule, L.LightningDataModule, L.callbacks.Callback) == (L.Module, L.DataModule, L.Callback)
    assert L.pytorch.callbacks.ModelCheckpoint is L.callbacks.ModelCheckpoint


def test_a_wrong_setting_is_a_configuration_error_and_a_value_error():
    with pytest.raises(ConfigurationError) as caught:
        L.Trainer(strategy="no such strategy")
    assert isinstance(caught.value, ValueError)


def differences(released, present):
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(present)}
    for place, (name, kind, default) in enumerate(released):
        if kind in VARIADIC:
            if kind not in [row[1] for row in present]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif default is not None and by_name[name][2] != default:
            yield f"the default of {name} was {default}"
        elif kind == "POSITIONAL_OR_KEYWORD" and by_name[name][:2] != (place, kind):
            yield f"{name} was at position {place}, and could be given by name too"
    names = [row[0] for row in released]
    for name, kind, default in present:
        if name not in names and kind not in VARIADIC and default is None:
            yield f"{name} is new and required"


@pytest.mark.parametrize("owner", sorted({path.rpartition(":")[0] for path in SIGNATURES}))
def test_parameters_keep_their_names_places_and_defaults(owner):
    paths = [path for path in SIGNATURES if path.startswith(f"{owner}:")]
    assert [f"{path}: {text}" for path in paths for text in differences(SIGNATURES[path], parameters(path))] == []


@pytest.mark.parametrize("kind", [DistributedStrategy, DDPStrategy, ShardedStrategy, FSDPStrategy])
def test_distributed_strategies_take_their_shared_arguments(kind):
    options = {"process_group_backend": "gloo", "start_method": "spawn", "activation_checkpointing_policy": "auto"}
    if kind in (ShardedStrategy, FSDPStrategy):
        options |= {"bucket_cap_mb": 5, "reduce_dtype": None, "cpu_offload": True}
    strategy = kind(timeout=timedelta(minutes=1), broadcast_buffers=False, **options)
    assert isinstance(strategy, DistributedStrategy)
    assert (strategy.timeout, kind().timeout) == (timedelta(minutes=1), timedelta(minutes=30))


@pytest.mark.parametrize("kind", [Strategy, OffloadStrategy])
def test_single_strategies_take_their_shared_arguments(kind):
    strategy = kind(device="cpu", activation_checkpointing_policy="auto")
    assert L.Trainer(strategy=strategy, devices=1).strategy.device.type == "cpu"


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Strategy, "auto single_device"),
        (DDPStrategy, "ddp ddp_spawn ddp_fork ddp_notebook ddp_find_unused_parameters_true"),
        (ShardedStrategy, "zero1 zero2 ddp_sharded zero2_offload"),
        (FSDPStrategy, "fsdp zero3 fsdp_offload fsdp_cpu_offload"),
        (OffloadStrategy, "offload"),
    ],
)
def test_the_names_of_strategies(kind, names):
    for name in names.split():
        assert isinstance(L.Trainer(accelerator="cpu", devices=1, strategy=name).strategy, kind), name
