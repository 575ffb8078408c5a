"""Fine-tune a language model from Hugging Face, and export its averaged weights for `from_pretrained`.

python examples/finetune_hf.py
python examples/finetune_hf.py --devices 2 --strategy fsdp
python examples/finetune_hf.py --offload-to scratch
python examples/finetune_hf.py --model my_model_folder --text my_book.txt --max-steps 1000
"""

import argparse
import math
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen as L

PADDING = -100  # the target that cross_entropy leaves out
HOLD_OUT_EVERY = 20  # every twentieth passage is kept for validation


class LanguageModel(L.LightningModule):
    def __init__(self, name, lr, max_steps, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.model = None

    def configure_model(self):
        # Built here, the model goes straight to where the strategy keeps it.
        if self.model is None:
            self.model = AutoModelForCausalLM.from_pretrained(self.hparams.name, dtype=torch.float32)
            self.model.train(self.hparams.dropout)  # it arrives in evaluation mode, and fit leaves modes alone

    def loss(self, batch):
        """The mean over the batch's real tokens, and their number."""
        # Padding is on the right, where causal attention never looks, so it needs no mask.
        logits = self.model(batch[:, :-1].clamp(min=0), use_cache=False).logits
        targets = batch[:, 1:].flatten()
        return F.cross_entropy(logits.flatten(0, 1).float(), targets), int((targets != PADDING).sum())

    def training_step(self, batch, batch_idx):
        loss, tokens = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True, batch_size=tokens)
        return {"loss": loss, "num_items": tokens}  # every token counts alike, whichever device it is on

    def validation_step(self, batch, batch_idx):
        loss, tokens = self.loss(batch)
        self.log("val_loss", loss, prog_bar=True, batch_size=tokens)

    def configure_optimizers(self):
        groups = [
            {"params": [parameter for parameter in self.parameters() if parameter.ndim > 1], "weight_decay": 0.1},
            {"params": [parameter for parameter in self.parameters() if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.hparams.lr)
        steps = self.hparams.max_steps

        def warm_up_then_fall(step):
            return min((step + 1) / (0.1 * steps), 1 - step / steps)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_fall)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def read_passages(path, tokenizer, context):
    """Each distinct paragraph as tokens, a long one in pieces. By default the text is Python's help pages."""
    try:
        text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    paragraphs = [paragraph for paragraph in dict.fromkeys(re.split(r"\n\s*\n", text)) if paragraph.strip()]
    encoded = tokenizer(paragraphs, verbose=False)["input_ids"] if paragraphs else []
    passages = [
        torch.tensor(tokens[start : start + context + 1])
        for tokens in encoded
        for start in range(0, len(tokens) - 1, context)
    ]
    if len(passages) < 2:
        sys.exit(f"{path} is too short: training and validation need a paragraph each.")
    return passages


def pad(passages):
    return pad_sequence(passages, batch_first=True, padding_value=PADDING)


def export(checkpoint, name, tokenizer, folder):
    """A checkpoint holds the whole model under every strategy, while the module may hold only this rank's share."""
    weights = L.callbacks.averaged_state_dict(L.load_checkpoint(checkpoint))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn (default: Python's help pages)")
    parser.add_argument("--out", type=Path, default="finetuned", help="for all results (default: %(default)s)")
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--devices", default="auto", help="how many GPUs, or processes on a CPU")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--strategy", default="auto", help="such as ddp, zero2, fsdp or offload")
    where.add_argument("--offload-to", metavar="FOLDER", help="keep weights and optimizer state on this disk")
    parser.add_argument("--precision", default="32-true", help="such as bf16-mixed")
    parser.add_argument("--max-steps", type=int, default=100, help="updates in all (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=8, help="over all devices together (default: %(default)s)")
    parser.add_argument("--context", type=int, default=128, help="most tokens in a passage (default: %(default)s)")
    parser.add_argument("--held-out", type=int, default=64, help="most validation passages (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=5e-5, help="(default: %(default)s)")
    parser.add_argument("--no-dropout", action="store_true", help="so that every strategy gives the same losses")
    args = parser.parse_args(arguments)
    if min(args.max_steps, args.batch_size, args.context, args.held_out) < 1:
        parser.error("counts and sizes must be positive")
    return args


def main(arguments=None):
    args = parse_arguments(arguments)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    passages = read_passages(args.text, tokenizer, args.context)
    held_out = passages[::HOLD_OUT_EVERY][: args.held_out]
    del passages[::HOLD_OUT_EVERY]

    L.seed_everything(0)
    module = LanguageModel(args.model, args.lr, args.max_steps, dropout=not args.no_dropout)
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=L.strategies.OffloadStrategy(to=args.offload_to) if args.offload_to else args.strategy,
        precision=args.precision,
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
        callbacks=[L.callbacks.EMA(decay=0.99, warmup=True), L.callbacks.ThroughputMonitor()],
        logger=L.loggers.CSVLogger(args.out, name="logs"),
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    batch_size = math.ceil(args.batch_size / trainer.world_size)
    validation = DataLoader(held_out, batch_size, collate_fn=pad)

    [before] = trainer.validate(module, validation, verbose=False)
    trainer.fit(module, DataLoader(passages, batch_size, shuffle=True, collate_fn=pad))
    trainer.save_checkpoint(args.out / "final.ckpt")
    [after] = trainer.validate(module, validation, verbose=False)  # of the average

    if trainer.is_global_zero:
        export(args.out / "final.ckpt", args.model, tokenizer, args.out / "model")
        print(f"Validation loss: {before['val_loss']:.5f} before, {after['val_loss']:.5f} after, in nats a token")
        print(f"Exported: {args.out / 'model'}")
    return trainer


if __name__ == "__main__":
    main()
