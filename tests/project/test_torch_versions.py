"""A torch that lacks a private API is refused by the name of that API."""

import importlib.util
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import filesystem
from torch.utils import _python_dispatch
from torch.utils.data import DataLoader

from fulmen.strategies.common import torch_private
from fulmen.strategies.errors import UnsupportedTorchError
from support.matrix import Setup
from support.sharding import Net


def refusal(name):
    return pytest.raises(UnsupportedTorchError, match=rf"private API .*{name}.* tested with torch 2\.11")


def test_a_missing_class_is_named_when_it_is_needed(monkeypatch):
    trainer = Setup("auto", 1).trainer(max_steps=1)
    trainer.fit(Net(), DataLoader(torch.ones(1, 3)))
    monkeypatch.delattr(filesystem, "_StorageInfo")
    with pytest.raises(OSError, match=r"private API .*_StorageInfo.* tested with torch 2\.11"):
        trainer.save_checkpoint("folder.ckpt", sharded=True)


def test_a_missing_function_or_attribute_is_named(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_norm")
    with refusal("_foreach_norm"):
        torch_private.norms([torch.ones(1)])
    with refusal("_remove_autograd_hooks"):
        torch_private.disconnect_ddp(nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        (torch_private.__name__, torch._C, "_is_cow_tensor"),
        (torch_private.__name__, torch._C, "_disabled_torch_function_impl"),
        (torch_private.__name__, torch._C, "_DisableFuncTorch"),
        ("fulmen.planner.fake_tensors", _python_dispatch, "TorchDispatchMode"),
    ],
)
def test_what_an_import_needs_is_named(module, owner, name, monkeypatch):
    importlib.import_module(module)
    spec = importlib.util.find_spec(module)
    monkeypatch.delattr(owner, name)
    with refusal(name):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_the_users_own_attribute_error_stays_as_it_is():
    class Faulty(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args):
            return cls._mistyped

    with pytest.raises(AttributeError, match="_mistyped"):
        torch_private.norms([torch.ones(1).as_subclass(Faulty)])


def test_no_function_is_left_out():
    functions = inspect.getmembers(torch_private, inspect.isfunction)
    bare = [name for name, function in functions if function.__code__.co_filename == torch_private.__file__]
    assert [name for name in bare if not name.startswith("_")] == []
