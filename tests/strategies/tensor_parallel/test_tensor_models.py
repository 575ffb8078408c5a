"""The GPT and a Llama under tensor parallel, against one plain process."""

import runpy
from functools import cache, partial

import pytest
import torch

import fulmen as L
from support.matrix import Setup, assert_close, weights
from support.models.tensor_parallel import CLIP, Mesh, loader, plain_loop, sgd
from support.paths import EXAMPLES
from support.ranks import run_ranks

DECAY = 0.8
LLAMA_SEQUENCE_PLAN = {
    "net.model.layers.0": "scatter_sequence",
    "net.model.layers.*.*_layernorm": "sequence_parallel",
    "net.model.layers.*.self_attn": "gather_sequence",
    "net.model.layers.*.self_attn.[qkv]_proj": "colwise",
    "net.model.layers.*.self_attn.o_proj": "rowwise_scatter_sequence",
    "net.model.layers.*.mlp": "gather_sequence",
    "net.model.layers.*.mlp.gate_proj": "colwise",
    "net.model.layers.*.mlp.up_proj": "colwise",
    "net.model.layers.*.mlp.down_proj": "rowwise_scatter_sequence",
    "net.model.norm": "gather_sequence",
    "net.lm_head": "vocabulary_colwise",
}


@cache
def example():
    return runpy.run_path(str(EXAMPLES / "tensor_parallel.py"))


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-2, eps=1e-4, fused=True)


def gpt():
    class GPT(example()["GPT"]):
        configure_optimizers = adamw

    torch.manual_seed(0)
    return GPT("abcdefg", layers=2, width=64, dropout=0.0, max_steps=10)


class Llama(L.Module):
    configure_optimizers = adamw

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.net = LlamaForCausalLM(LlamaConfig(vocab_size=7, num_hidden_layers=2, **sizes)).train()

    def loss(self, batch):
        return self.net(batch[0], labels=batch[0]).loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


MODELS = {
    "gpt": (gpt, lambda: example()["PLAN"]),
    "gpt_sequence": (gpt, lambda: example()["SEQUENCE_PLAN"]),
    "llama": (Llama, lambda: None),
    "llama_sequence": (Llama, lambda: LLAMA_SEQUENCE_PLAN),
}


class Shapes(L.Callback):
    def on_train_start(self, trainer, module):
        held = [getattr(weight, "to_local", weight.detach)() for weight in module.parameters()]
        self.share = sum(map(torch.numel, held)) / sum(map(torch.numel, module.parameters()))


def fit(name, epochs, data_ranks, strategy, ckpt_path=None):
    module, ema, shapes = MODELS[name][0](), L.callbacks.EMA(DECAY), Shapes()
    is_split = strategy != "auto"
    trainer = Setup(strategy, 2 * data_ranks if is_split else 1).trainer(
        max_epochs=epochs,
        gradient_clip_val=CLIP,
        accumulate_grad_batches=1 if is_split else data_ranks,
        callbacks=[ema, shapes],
        num_sanity_val_steps=1,
    )
    trainer.fit(module, loader(), loader(5), ckpt_path=ckpt_path)
    trainer.save_checkpoint(f"{name}-{epochs}.ckpt")
    with ema.averaged():
        average = {key: value.clone() for key, value in module.state_dict().items()}
    return weights(trainer), average, trainer.callback_metrics["val_loss"], shapes.share


def split_fits(names, epochs, data_ranks, sharded):
    results = {}
    for name in names:
        strategy = L.strategies.ModelParallelStrategy(tensor_parallel_size=2, plan=MODELS[name][1](), sharded=sharded)
        results[name] = fit(name, epochs, data_ranks, strategy, f"{name}-{epochs - 1}.ckpt" if epochs > 1 else None)
    return results


def expected(name, epochs, data_ranks):
    module = MODELS[name][0]()
    average = {key: value.clone() for key, value in module.state_dict().items()}

    def update():
        for key, value in module.state_dict().items():
            average[key].lerp_(value, 1 - DECAY)

    state = {key: value.clone() for key, value in plain_loop(module, loader(), data_ranks, epochs, update).items()}
    module.load_state_dict(average)
    return state, average, module.loss(loader(5).dataset.tensors).detach()


thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("names", "data_ranks", "sharded"),
    [
        (["gpt"], 2, True),
        pytest.param(list(MODELS), 1, False, marks=thorough),
        pytest.param(["gpt", "llama"], 1, True, marks=thorough),
        pytest.param(list(MODELS), 2, False, marks=thorough),
        pytest.param(list(MODELS)[1:], 2, True, marks=thorough),
    ],
    ids=str,
)
def test_split_then_whole_then_split_equals_one_process(names, data_ranks, sharded):
    first = run_ranks(2 * data_ranks, split_fits, names, 1, data_ranks, sharded, timeout=300)
    second = {name: fit(name, 2, data_ranks, "auto", f"{name}-1.ckpt") for name in names}
    third = run_ranks(2 * data_ranks, split_fits, names, 3, data_ranks, sharded, timeout=300)
    for name in names:
        for epochs, by_rank in enumerate([first, [second], third], start=1):
            right = expected(name, epochs, data_ranks)
            for results in by_rank:
                assert_close(results[name][:3], right, 2e-5)
        assert first[0][name][3] < (0.35 if sharded and data_ranks > 1 else 0.6)


class Tuned(Llama):
    """Qwen3's plan has norms on split heads, Phi3's gathers, and LoRA puts its own layers in place of planned ones."""

    def __init__(self, kind, dropout=0.0):
        import peft
        from transformers import AutoConfig, AutoModelForCausalLM

        L.Module.__init__(self)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"head_dim": 4, "vocab_size": 7, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1}
        net = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes))
        lora = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
        self.net = peft.get_peft_model(net, lora).train().requires_grad_(True)

    def configure_optimizers(self):
        return sgd(self.parameters())


def tuned_fits(data, sharded):
    mesh = Mesh(data, sharded)
    for kind in "qwen3", "phi3":
        mesh.compare(partial(Tuned, kind), mesh.strategy(plan=None))
    found = []
    for strategy in mesh.strategy(plan=None), "ddp":
        trainer = mesh.trainer(strategy, global_batch_size=4, max_steps=2)
        trainer.fit(Tuned("llama", dropout=0.3), loader())
        found.append(weights(trainer))
    assert_close(*found)


@thorough
@pytest.mark.parametrize(("data", "sharded"), [(1, False), (2, True)])
def test_transformers_plans_with_tied_embeddings_and_lora(data, sharded):
    pytest.importorskip("peft")
    run_ranks(2 * data, tuned_fits, data, sharded, timeout=280)
