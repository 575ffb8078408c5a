"""examples/finetune_hf.py on a tiny random GPT-2 in a folder, against transformers' own loss in a plain loop."""

import copy
import csv
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.matrix import assert_close
from support.paths import EXAMPLES
from support.ranks import run_ranks

transformers = pytest.importorskip("transformers")

EXAMPLE = str(EXAMPLES / "finetune_hf.py")
WORDS = ["blå", "bær", "på", "fjellet", "og", "i", "skogen"]
STEPS, RATE = 4, 0.01


@pytest.fixture
def pretrained(monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "og"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained("tiny")
    # Paragraphs of very different lengths, so that a mean over batches is far from the mean over tokens.
    paragraphs = [[WORDS[(start + i) % 7] for i in range(length)] for start in range(4) for length in (2, 3, 12)]
    Path("text.txt").write_text("\n\n".join(map(" ".join, paragraphs)), encoding="utf-8-sig", newline="\r\n")
    return model.eval(), [torch.tensor([WORDS.index(word) for word in paragraph]) for paragraph in paragraphs]


def plain_loop(model, passages):
    """The losses and the average. 11 passages in batches of 4 end in a short one."""
    groups = [
        {"params": [parameter for parameter in model.parameters() if (parameter.ndim > 1) == wide]}
        for wide in (True, False)
    ]
    groups[1]["weight_decay"] = 0
    optimizer, average, losses = torch.optim.AdamW(groups, weight_decay=0.1), copy.deepcopy(model), []
    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()  # the validation pass before training draws its loader's seed
    loader = DataLoader(passages[1:], 4, shuffle=True, collate_fn=list)
    for step, batch in enumerate([*loader, *loader][:STEPS]):
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        loss = model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = RATE * (1 - step / STEPS)
        optimizer.step()
        for averaged, live in zip(average.parameters(), model.parameters(), strict=True):
            averaged.data.lerp_(live.data, 1 - (1 + step) / (10 + step))
        losses.append(loss.item())
    return losses, average


def finetune(cases):
    main, tied = runpy.run_path(EXAMPLE)["main"], []
    common = ["--model=tiny", "--text=text.txt", "--accelerator=cpu", "--no-dropout", "--batch-size=4"]
    for name, arguments in cases.items():
        model = main([*common, f"--max-steps={STEPS}", f"--lr={RATE}", f"--out={name}", *arguments]).model.model
        tied.append(model.lm_head.weight is model.transformer.wte.weight)
    return tied


def test_every_strategy_gives_the_losses_and_the_export_of_a_plain_loop(pretrained):
    losses, average = plain_loop(*pretrained)
    single = {"plain": [], "disk": ["--offload-to=scratch"]}
    several = {name: ["--devices=2", f"--strategy={name}"] for name in ("ddp", "zero2", "fsdp")}
    assert finetune(single) == [True] * 2
    assert run_ranks(2, finetune, several, timeout=200) == [[True] * 3] * 2
    for name in single | several:
        with Path(name, "logs/version_0/metrics.csv").open() as file:
            assert_close([float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]], losses)
        exported = transformers.AutoModelForCausalLM.from_pretrained(f"{name}/model")
        tokens = transformers.AutoTokenizer.from_pretrained(f"{name}/model")("blå bær på", return_tensors="pt")
        assert exported.lm_head.weight is exported.transformer.wte.weight
        assert_close(exported(tokens["input_ids"]).logits, average(torch.tensor([[0, 1, 2]])).logits, 1e-4)


@pytest.mark.parametrize(("content", "message"), [(b"", "too short"), (b"og i", "too short"), (b"\xff", "as UTF-8")])
def test_it_says_what_is_wrong_with_a_text(pretrained, content, message):
    Path("text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune({"out": []})


@pytest.mark.thorough
def test_check_finds_nothing(pretrained, monkeypatch):
    def check(trainer, *args):
        raise SystemExit(trainer.check(*args))

    monkeypatch.setattr("fulmen.Trainer.fit", check)
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(EXAMPLE)["main"](["--model=tiny", "--text=text.txt", "--context=8", "--strategy=offload"])
    assert not ending.value.code.findings and not ending.value.code.not_checked
