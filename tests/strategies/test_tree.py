"""Which containers the tree walkers enter, and what they keep of them."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

from fulmen.strategies.common.tree import leaves, map_batch, map_leaves, move_to_device

META = torch.device("meta")
Pair = namedtuple("Pair", ["x", "label"])


@dataclass(frozen=True)
class Sample:
    x: object
    name: str = "sample"


class MovesInPlace(UserDict):
    def to(self, device):
        self.device = device


def test_a_batch_keeps_its_containers_and_all_its_tensors_move():
    x = torch.ones(2)
    batch = {
        "pair": Pair(x, Pair([x], "text")),
        "sample": Sample(Sample((x, None))),
        "mapping": UserDict(inner=UserDict(x=x)),
        "default": defaultdict(list, x=[x, 3, b"raw"]),
    }
    moved = move_to_device(batch, META)
    assert {key: type(value) for key, value in moved.items()} == {key: type(value) for key, value in batch.items()}
    assert (moved["pair"].label.label, moved["sample"].name, moved["default"]["x"][1:]) == (
        "text",
        "sample",
        [3, b"raw"],
    )
    assert moved["default"].default_factory is list

    for tree, device in ((moved, "meta"), (batch, "cpu")):
        devices = []
        map_batch(tree, Tensor, lambda tensor, devices=devices: devices.append(tensor.device.type))
        assert devices == [device] * 5


def test_an_object_with_a_to_method_moves_itself():
    encoding = MovesInPlace(x=torch.ones(2))
    assert move_to_device(OrderedDict(text=encoding), META)["text"] is encoding
    assert (encoding.device, encoding["x"].device.type) == (META, "cpu")


def test_map_leaves_keeps_a_state_dicts_metadata():
    state = nn.BatchNorm1d(2).state_dict()
    changed = map_leaves(state, Tensor, lambda tensor: tensor + 1)
    assert changed._metadata == state._metadata
    assert (changed["weight"].tolist(), state["weight"].tolist()) == ([2, 2], [1, 1])


def test_leaves_enters_only_plain_containers_and_lists_a_tensor_once():
    x, hidden = torch.ones(2), torch.zeros(2)
    found = leaves({"plain": [x, (x,)], "other": [Pair(hidden, 0), Sample(hidden), UserDict(x=hidden)]}, Tensor)
    assert [id(tensor) for tensor in found] == [id(x)]


def test_a_transformers_output_changes_as_a_dataclass_and_as_a_dict():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    original = outputs.CausalLMOutput(logits=torch.ones(2), hidden_states=(torch.ones(1),))
    original["extra"] = torch.ones(1)
    changed = map_batch(original, Tensor, lambda tensor: tensor + 1)
    assert (type(changed), list(changed), changed.loss) == (type(original), list(original), None)
    assert changed.logits is changed["logits"] is changed[0]
    assert (changed.logits.tolist(), changed["hidden_states"][0].item(), changed.extra.item()) == ([2, 2], 2, 2)
    assert original["logits"].tolist() == original.logits.tolist() == [1, 1]


def test_a_tokenizers_output_keeps_its_encodings():
    tokenization = pytest.importorskip("transformers.tokenization_utils_base")
    original = tokenization.BatchEncoding({"ids": torch.ones(2)}, encoding=["offsets"], n_sequences=1)
    changed = map_batch(original, Tensor, lambda tensor: tensor + 1)
    assert (changed.ids.tolist(), changed.encodings, changed.n_sequences) == ([2, 2], ["offsets"], 1)
    assert original.ids.tolist() == [1, 1]
