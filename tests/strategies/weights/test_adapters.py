"""Float32 adapters on frozen 16-bit weights, at any depth, and saving them from rank 0 alone."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fulmen as L
from support.matrix import Setup, assert_close, setups
from support.sharding import Net, compare, held_bytes, loader, run_checks


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 3).bfloat16().requires_grad_(False)
        self.adapters = nn.ModuleDict({"down": nn.Linear(3, 1), "up": nn.Linear(1, 3)})

    def forward(self, x):
        return self.base(x.bfloat16()).float() + self.adapters["up"](self.adapters["down"](x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = Adapted(), Adapted(), nn.LayerNorm(3).bfloat16().requires_grad_(False)

    def forward(self, x):
        return x + self.second(self.first(self.norm(x.bfloat16()).float()))


class MixedTypes(Net):
    def build(self):
        self.blocks = nn.Sequential(*(Layer() for _ in range(self.options["depth"])))


def mixed_types(setup):
    for depth in (1, 2, 3, 8):
        compare(setup, partial(MixedTypes, depth=depth), rounds=2, tolerance=5e-3)


@setups(2, thorough=["ddp-2", "zero1-2", "zero2-2"])
def test_mixed_types_train_at_any_depth(setup):
    run_checks(setup, [mixed_types])


class Llama(Net):
    """Built in `configure_model`, and so large that it stays sharded."""

    def build(self):
        self.stem = self.blocks = self.head = self.llama = None

    def configure_model(self):
        import peft
        import transformers

        if self.llama is None:
            torch.manual_seed(0)
            sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "vocab_size": 16}
            base = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).bfloat16()
            adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            self.llama = peft.get_peft_model(base, adapters)

    def loss(self, batch):
        tokens = (batch.abs() * 5).long().clamp(max=15)
        return self.llama(tokens, labels=tokens).loss


def trains_and_saves_an_adapter(setup):
    module, trainer = Llama(), setup.trainer()
    trainer.fit(module, loader(setup, 2))
    assert held_bytes(module.parameters()) < 0.6 * sum(parameter.nbytes for parameter in module.parameters())
    trainer.save_checkpoint("all.ckpt")
    if trainer.is_global_zero:
        module.llama.save_pretrained("adapter")
        module.llama.merge_and_unload().save_pretrained("merged")


@pytest.mark.thorough
def test_rank_zero_saves_the_adapter_of_a_sharded_llama():
    setup = Setup("fsdp", 2)
    setup.run(trains_and_saves_an_adapter)
    reference = Llama()
    reference.configure_model()
    Setup("auto", 1).trainer(accumulate_grad_batches=2).fit(reference, loader(setup, 2))
    reference.llama.save_pretrained("expected")
    saved = load_file("adapter/adapter_model.safetensors")
    assert_close(saved, load_file("expected/adapter_model.safetensors"), 1e-4)
    reference.load_state_dict(L.load_checkpoint("all.ckpt")["state_dict"])
    assert_close(load_file("merged/model.safetensors"), dict(reference.llama.merge_and_unload().state_dict()), 0)
