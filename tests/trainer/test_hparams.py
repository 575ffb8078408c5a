"""`save_hyperparameters` and `load_from_checkpoint`."""

import collections
import copy
import dataclasses
import io
import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.strategies.errors import ConfigurationError
from support.parity import QUIET, compare, loader, regression

Regression = regression(L)


def saved(model, datamodule=None, **options):
    trainer = L.Trainer(max_steps=1, logger=False, enable_checkpointing=False, **QUIET, **options)
    trainer.fit(model, datamodule or loader())
    trainer.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def forms(Model):
    """For each way to save hyperparameters, a module that uses it."""

    class All(Model):
        def __init__(self, width, rate=0.1, *, name="a", **extra):
            super().__init__()
            self.save_hyperparameters()

    class Named(Model):
        def __init__(self, width=1, rate=0.1):
            super().__init__()
            self.save_hyperparameters("rate")

    class Ignoring(Model):
        def __init__(self, width, loss_fn=None):
            super().__init__()
            self.save_hyperparameters(ignore="loss_fn", logger=False)

    class Child(All):
        def __init__(self, depth, width=4):
            super().__init__(2 * width, rate=0.5)

    class BothSave(Named):
        def __init__(self, depth, **options):
            super().__init__(**options)
            self.save_hyperparameters(ignore=["width"])

    class Holder(Model):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    class Copied(Model):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(dict(config))

    class Changing(Model):
        def __init__(self, width):
            super().__init__()
            width = int(width)
            self.save_hyperparameters()
            self.hparams.update(depth=3)
            self.hparams.rate = 0.5

    class Outer(Model):
        def __init__(self, depth):
            super().__init__()
            self.inner = Named(rate=0.7)
            self.save_hyperparameters()

    @dataclasses.dataclass(eq=False)
    class Fields(Model):
        width: int
        rate: float = 0.1

        def __post_init__(self):
            super().__init__()
            self.save_hyperparameters()

    return {
        "all": lambda: All(3, name="b", sizes=[1, 2], nested={"a": None}),
        "named": lambda: Named(3, 0.2),
        "ignore": lambda: Ignoring(3, nn.MSELoss()),
        "parent saves": lambda: Child(2),
        "both save": lambda: BothSave(2, width=3, rate=0.3),
        "dict": lambda: Holder({"width": 3}),
        "copied dict": lambda: Copied({"width": 3}),
        "namespace": lambda: Holder(Namespace(width=3)),
        "changed later": lambda: Changing("3"),
        "nested": lambda: Outer(2),
        "dataclass": lambda: Fields(3),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", forms(Regression))
def test_every_form_is_kept_logged_saved_and_loaded_as_in_lightning(form):
    def script(s):
        model = forms(s.Model)[form]()
        s.fit(model, max_steps=1, watch=False).save_checkpoint("saved.ckpt")
        loaded = type(model).load_from_checkpoint("saved.ckpt")
        s.see(model.hparams, model.hparams_initial, loaded.hparams, loaded.state_dict(), loaded.training)

    compare(script)


@dataclasses.dataclass
class Sizes:
    width: int = 2


@dataclasses.dataclass
class Config:
    sizes: Sizes
    folder: Path


class Mixed(Regression):
    def __init__(self, config: Config, path, args, loss_fn=None, rate=0.1):
        super().__init__()
        self.save_hyperparameters()


class Wide(Regression):
    def __init__(self, width, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.extra = nn.Linear(width, 1)


def test_objects_among_the_hyperparameters_load_safely():
    config, args = Config(Sizes(5), Path("data")), Namespace(layers=collections.UserList([1, 2]))
    with pytest.warns(UserWarning, match="will not hold.*loss_fn.*MSELoss"):
        path = saved(Mixed(config, Path("here"), args, nn.MSELoss()))
    assert "loss_fn" not in torch.load(path, weights_only=True)["hyper_parameters"]
    with pytest.warns(UserWarning, match="could not hold.*loss_fn"):
        loaded = Mixed.load_from_checkpoint(path)
    assert loaded.hparams == {"config": config, "path": Path("here"), "args": args, "loss_fn": None, "rate": 0.1}
    assert isinstance(Mixed.load_from_checkpoint(path, loss_fn=nn.L1Loss()).hparams.loss_fn, nn.L1Loss)


def test_a_dataclass_that_holds_all_hyperparameters_comes_back():
    class Configured(Regression):
        def __init__(self, config: Config):
            super().__init__()
            self.save_hyperparameters(config)
            self.config = config

    model = Configured(Config(Sizes(5), Path("data")))
    assert model.hparams.sizes.width == 5
    assert Configured.load_from_checkpoint(saved(model)).config == model.config


def test_standard_containers_in_a_checkpoint_keep_their_behaviour():
    class Remembering(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["recent"] = collections.deque([Path("a"), 2], maxlen=2)
            checkpoint["history"] = collections.defaultdict(list, loss=[1.0])

    checkpoint = L.load_checkpoint(saved(Remembering()))
    assert (list(checkpoint["recent"]), checkpoint["recent"].maxlen) == ([Path("a"), 2], 2)
    assert (checkpoint["history"]["loss"], checkpoint["history"]["new"]) == ([1.0], [])


def test_overrides_win_over_a_file_and_the_file_over_the_checkpoint():
    path = saved(Wide(2))
    Path("hparams.yaml").write_text("width: 2\nrate: 0.5\n")
    assert Wide.load_from_checkpoint(path, rate=0.3).hparams.rate == 0.3
    assert Wide.load_from_checkpoint(path, hparams_file="hparams.yaml").hparams.rate == 0.5
    assert Wide.load_from_checkpoint(path, hparams_file="hparams.yaml", rate=0.3).hparams.rate == 0.3
    with pytest.raises(ConfigurationError, match="Did you mean 'rate'"):
        Wide.load_from_checkpoint(path, rates=0.3)


def test_strict_loading():
    path = saved(Regression())
    with pytest.raises(ConfigurationError, match=r"load_from_checkpoint\(path, width="):
        Wide.load_from_checkpoint(path)
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        Wide.load_from_checkpoint(path, width=2)
    with pytest.warns(UserWarning, match=r"extra\.weight"):
        loaded = Wide.load_from_checkpoint(path, width=2, strict=False)
    assert torch.equal(loaded.net[0].weight, L.load_checkpoint(path)["state_dict"]["net.0.weight"])


@pytest.mark.parametrize(
    ("location", "device"),
    [("meta", "meta"), ({"cpu": "meta"}, "meta"), ({"cuda:0": "meta"}, "cpu"), (lambda storage, _: storage, "cpu")],
)
def test_map_location(location, device):
    file = io.BytesIO(Path(saved(Wide(2))).read_bytes())
    assert Wide.load_from_checkpoint(file, map_location=location).device.type == device


def test_a_datamodule_comes_back_with_its_state():
    class Data(L.DataModule):
        def __init__(self, batches=1, seed=0):
            super().__init__()
            self.save_hyperparameters()
            self.position = 0

        def train_dataloader(self):
            self.position = 7
            return loader(self.hparams.batches)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    loaded = Data.load_from_checkpoint(saved(Wide(2), Data(3)), seed=1)
    assert (loaded.hparams, loaded.position) == ({"batches": 3, "seed": 1}, 7)


@pytest.mark.parametrize("owner", [Regression(), L.DataModule()], ids=["module", "datamodule"])
def test_misuse_names_the_remedy(owner):
    with pytest.raises(TypeError, match="Call it on the class"):
        owner.load_from_checkpoint("saved.ckpt")
    with pytest.raises(AttributeError, match="save_hyperparameters"):
        owner.hparams = {"rate": 1}
    with pytest.raises(ConfigurationError, match="one dict, Namespace or dataclass"):
        owner.save_hyperparameters(3)


def test_misspelt_hyperparameters():
    class Misspelt(Regression):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters("rates")

    with pytest.raises(ConfigurationError, match="Did you mean 'rate'"):
        Misspelt(1)
    with pytest.raises(AttributeError, match="Did you mean 'width'"):
        _ = Wide(2).hparams.widht


def test_a_namespace_that_was_saved_through_vars_comes_back():
    class FromArguments(Regression):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters(vars(args))

    hparams = FromArguments.load_from_checkpoint(saved(FromArguments(Namespace(rate=0.5, width=2)))).hparams
    del hparams.width
    assert hparams == copy.deepcopy(hparams) == pickle.loads(pickle.dumps(hparams)) == {"rate": 0.5}
