"""Each utility is called as Lightning's own is, and gives the same."""

import importlib
import inspect
import os
import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import assert_close, setups
from support.sharding import Net, loader

pytest.importorskip("lightning")


def tied_layers():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    layers[2].weight = layers[0].weight
    layers(torch.ones(2)).square().sum().backward()
    return layers


def gradients(find):
    grad_norm = find("pytorch.utilities.grad_norm")
    return [
        {name: round(float(norm), 5) for name, norm in grad_norm(tied_layers(), *arguments).items()}
        for arguments in [(2,), ("inf", "."), (1.5,)]
    ]


def ties(find):
    find_shared = find("pytorch.utilities.find_shared_parameters")
    more = find("pytorch.utilities.set_shared_parameters")(tied_layers(), [["1.bias", "0.bias"]])
    return find_shared(tied_layers()), find_shared(more)


def data(find):
    batch = {"x": [torch.ones(3, 2, requires_grad=True) * 2], "n": 1.5, "a": np.arange(2)}
    stream = DataLoader(find("pytorch.demos.boring_classes.RandomIterableDataset")(1, 2))
    return (
        find("pytorch.utilities.move_data_to_device")(batch, "meta")["x"][0].device,
        find("pytorch.utilities.memory.recursive_detach")(batch)["x"][0].requires_grad,
        str(find("fabric.utilities.apply_func.convert_to_tensors")({"n": 1.5, "a": np.arange(2)}, "cpu")),
        find("fabric.utilities.apply_func.convert_tensors_to_scalars")({"a": [torch.tensor([2])]}),
        find("pytorch.utilities.data.extract_batch_size")({"x": batch["x"]}),
        [find(f"fabric.utilities.data.{name}")(stream) for name in ("sized_len", "has_len", "has_iterable_dataset")],
        [find("fabric.utilities.suggested_max_num_workers")(ranks) for ranks in (1, 64)],
    )


def hyperparameters(find):
    def parsing(name):
        return find(f"pytorch.utilities.parsing.{name}")

    class Model(find("pytorch.LightningModule")):
        def __init__(self, width, *layers, rate=0.1, **more):
            super().__init__()
            parsing("save_hyperparameters")(self, ignore="depth")
            frame = inspect.currentframe()
            self.found = parsing("get_init_args")(frame), parsing("collect_init_args")(frame, [], classes=(Model,))

        def training_step(self, batch, *others):
            pass

    model, settings = Model(3, depth=2), {"kept": {"a": 1, "b": 2}, "dropped": lambda: 0}
    parsing("lightning_setattr")(model, "rate", 0.5)
    with pytest.warns(UserWarning, match="dropped"):
        parsing("clean_namespace")(settings)
    find("pytorch.core.saving.update_hparams")(settings, {"kept": {"b": 3}, "new": 4})
    find("pytorch.core.saving.save_hparams_to_yaml")("h.yaml", Namespace(**settings))
    is_overridden = find("pytorch.utilities.model_helpers.is_overridden")
    takes = find("pytorch.utilities.signature_utils.is_param_in_hook_signature")
    return (
        (dict(model.hparams), model.found, parsing("parse_class_init_keys")(Model)),
        (parsing("lightning_getattr")(model, "rate"), parsing("lightning_hasattr")(model, "depth")),
        find("pytorch.core.saving.load_hparams_from_yaml")("h.yaml", use_omegaconf=False),
        [is_overridden(hook, model) for hook in ("training_step", "test_step", "no_hook")],
        [takes(model.training_step, "batch_idx", explicit=explicit) for explicit in (False, True)],
    )


def values_for_loggers(find):
    def helper(name):
        return find(f"fabric.utilities.logger._{name}")

    params = Namespace(a={"b": Namespace(c=1)}, rows=[{"d": np.float32(2)}], kind=nn.ReLU, path=Path("p"), none=None)
    flat = helper("sanitize_callable_params")(helper("flatten_dict")(helper("convert_params")(params)))
    as_json = helper("convert_json_serializable")({"path": Path("p"), "list": [1]})
    return helper("add_prefix")(helper("sanitize_params")(flat), "x", "-"), as_json, helper("convert_params")(None)


def seeds(find):
    find("pytorch.seed_everything")(3)
    with find("pytorch.utilities.seed.isolate_rng")():
        inside = torch.rand(()).item(), np.random.rand()
    after = torch.rand(()).item(), np.random.rand()
    find("fabric.utilities.seed.reset_seed")()
    return inside, after, torch.rand(()).item()


def files(find):
    find("fabric.utilities.cloud_io._atomic_save")({"a": 1}, "saved.pt")
    remote = find("fabric.utilities.cloud_io.get_filesystem")("memory://folder")
    return find("fabric.utilities.cloud_io._load")("saved.pt"), os.listdir(), type(remote)


def messages(find):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        find("pytorch.utilities.disable_possible_user_warnings")()
        warnings.warn("hidden", find("pytorch.utilities.warnings.PossibleUserWarning"), stacklevel=1)
        find("pytorch.utilities.rank_zero_deprecation")("old")
    clipping = find("pytorch.utilities.GradClipAlgorithmType")
    shown = [(str(warning.message), issubclass(warning.category, DeprecationWarning)) for warning in caught]
    return shown, clipping.NORM == "Norm", sorted(clipping.supported_types())


def throughput(find):
    meter, rows = find("fabric.utilities.Throughput")(available_flops=50, world_size=2, window_size=3), []
    for step in range(1, 6):
        meter.update(time=2.0 * step, batches=step, samples=step**2, lengths=9 * step**2, flops=8 * step)
        rows.append(meter.compute())
    layer = nn.Linear(4, 3)
    measure = find("fabric.utilities.measure_flops")
    return rows, [measure(layer, lambda: layer(torch.ones(2, 4)), loss) for loss in (None, torch.sum)]


def hardware(find):
    cpu = find("pytorch.accelerators.CPUAccelerator")()
    strategy = find("pytorch.strategies.SingleDeviceStrategy")("cpu")
    trainer = find("pytorch.Trainer")(accelerator=cpu, devices=2, strategy="ddp")
    choice = find("pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector")(accelerator="cpu")
    return (
        (cpu.name(), cpu.parse_devices("2"), cpu.get_parallel_devices(2), cpu.auto_device_count()),
        (strategy.root_device, isinstance(trainer.strategy, type(strategy))),
        (trainer._accelerator_connector.is_distributed, trainer._accelerator_connector._parallel_devices),
        (choice._accelerator_flag, choice._devices_flag),
        find("pytorch.accelerators.CUDAAccelerator").is_available(),
    )


def toy_models(find):
    results = []
    for name in ("BoringModel", "ManualOptimBoringModel", "DemoModel"):
        torch.manual_seed(0)
        model, rows = (find(f"pytorch.demos.boring_classes.{kind}")() for kind in (name, "BoringDataModule"))
        find("pytorch.Trainer")(max_steps=3, limit_val_batches=0, barebones=True).fit(model, rows)
        results.append({name: round(value.sum().item(), 5) for name, value in model.state_dict().items()})
    return results


def text(find):
    Path("data").mkdir(exist_ok=True)
    Path("data/wikitext-2.txt").write_text("a b c a\n\nd b e\n" * 3)
    words = find("pytorch.demos.WikiText2")(Path("data"), block_size=3, download=False)
    batches = list(find("pytorch.demos.SequenceSampler")(words, batch_size=2))
    inputs, targets = next(iter(DataLoader(words, batch_sampler=batches)))
    torch.manual_seed(0)
    lstm = find("pytorch.demos.SimpleLSTM")(words.vocab_size, 4, 4, 2).eval()
    transformer = find("pytorch.demos.Transformer")(words.vocab_size, 4, 2, 4, 1)
    shapes = {name: value.shape for name, value in transformer.state_dict().items()}
    scores = lstm(inputs, lstm.init_hidden(2))[0].tolist()
    return batches, inputs.tolist(), targets.tolist(), scores, shapes, transformer(inputs, targets).shape


def samplers(find):
    def shares(path, source, **options):
        ranks = [find(path)(source, num_replicas=3, rank=rank, **options) for rank in range(3)]
        for sampler in ranks:
            find("fabric.utilities.data._set_sampler_epoch")(DataLoader(range(99), sampler=sampler), 4)
        return [(len(sampler), list(sampler)) for sampler in ranks]

    drawn = [9, 7, 7, 5, 3, 2, 1]
    return [
        shares(path, drawn, shuffle=shuffle)
        for shuffle in (False, True)
        for path in (
            "fabric.utilities.distributed.DistributedSamplerWrapper",
            "pytorch.overrides.distributed.UnrepeatedDistributedSampler",
            "pytorch.overrides.distributed.UnrepeatedDistributedSamplerWrapper",
        )
    ]


def private_helpers(find):
    layers = tied_layers()
    optimizer = torch.optim.Adam(layers.parameters())
    optimizer.step()
    find("fabric.utilities.optimizer._optimizers_to_device")([optimizer], "meta")
    torch.save({"weight": torch.arange(3.0)}, "weights.pt")
    states = find("fabric.utilities.seed._collect_rng_states")()
    first = torch.rand(()), np.random.rand()
    find("fabric.utilities.seed._set_rng_states")(states)
    return (
        {name: value.device for name, value in optimizer.state[layers[0].weight].items()},
        torch.sum(find("fabric.utilities.load._lazy_load")("weights.pt")["weight"]),
        first == (torch.rand(()), np.random.rand()),
        find("fabric.utilities.distributed._sync_ddp_if_available")(torch.ones(())),
    )


CASES = [gradients, ties, data, hyperparameters, values_for_loggers, seeds, files, messages, throughput, hardware]


@pytest.mark.parametrize("case", [*CASES, toy_models, text, samplers, private_helpers], ids=lambda case: case.__name__)
def test_a_utility_gives_what_lightnings_does(case, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def finder(spell):
        return lambda path: getattr(importlib.import_module(spell(path).rpartition(".")[0]), path.rpartition(".")[2])

    ours = case(finder(lambda path: f"fulmen.{path}".replace(".pytorch", "")))
    assert ours == case(finder(lambda path: f"lightning.{path}"))


def test_the_language_models_learn_a_text():
    Path("data").mkdir()
    Path("data/wikitext-2.txt").write_text("a b c d\n" * 300)
    for model in (L.demos.LightningLSTM(5), L.demos.LightningTransformer(5)):
        before = model.model.decoder.bias.detach().clone()
        L.Trainer(max_steps=1, barebones=True).fit(model)
        assert not model.model.decoder.bias.equal(before)


def test_an_accelerator_whose_methods_would_be_ignored_is_refused():
    class Pinned(L.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    with pytest.raises(ValueError, match=r"Nothing would call Pinned\.setup_device"):
        Pinned()


class ReadsNorms(Net):
    def on_before_optimizer_step(self, optimizer):
        self.norms = [L.utilities.grad_norm(self, 2), L.utilities.grad_norm(self.blocks[0], "inf")]
        place, helpers = torch.tensor(self.global_rank + 1.0), L.utilities.distributed
        self.places = helpers._all_gather_ddp_if_available(place).tolist(), helpers._sync_ddp(place).item()


def norms_of_a_step(setup):
    module, plain, batches = ReadsNorms(), Net(), loader(setup, 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*reads gradients")
        trainer = setup.trainer()
        trainer.fit(module, batches)
    plain.loss(torch.cat(list(batches))).backward()
    grad_norm = L.utilities.grad_norm
    assert_close(module.norms, [grad_norm(plain, 2), grad_norm(plain.blocks[0], "inf")])
    assert module.places == ((1, 1) if setup.world == 1 else ([1, 2], 3))
    return L.utilities.is_shared_filesystem(trainer.strategy, "."), os.listdir()


@setups(1, 2, thorough=["disk-1", "ddp-2", "zero1-2", "zero2-2", "fsdp-2"])
def test_grad_norm_is_that_of_one_plain_step(setup):
    is_shared, left = setup.run(norms_of_a_step)[0]
    assert is_shared and not [name for name in left if len(name) == 33]
