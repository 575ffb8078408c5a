"""Distil a small GPT from a larger one through stored top-k logits, beside the same student trained alone.

python examples/distill_gpt.py
python examples/distill_gpt.py --devices 2 --strategy ddp
python examples/distill_gpt.py --text my_book.txt --teacher-steps 5000 --student-steps 5000
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from gpt import GPT, read_text, split_passages
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import SaveLogits, collate_records, load_activations, top_k_distillation_loss

BATCH_SIZE = 16  # over all devices together


class Teacher(GPT):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Student(GPT):
    """It learns from the teacher's logits and from the text, in equal parts."""

    temperature = 1.0

    def training_step(self, batch, batch_idx):
        (tokens, following), records = batch
        logits = self(tokens)
        from_teacher = top_k_distillation_loss(logits, records, self.temperature)
        from_text = F.cross_entropy(logits.flatten(0, 1).float(), following.flatten())
        self.log("train_loss", from_text, prog_bar=True)
        return (from_teacher + from_text) / 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn (default: Python's help pages)")
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--devices", type=int, default=1, help="how many GPUs, or processes on a CPU")
    parser.add_argument("--strategy", default="auto", help="such as ddp")
    parser.add_argument("--teacher-steps", type=int, default=1500, help="(default: %(default)s)")
    parser.add_argument("--student-steps", type=int, default=1200, help="for each student (default: %(default)s)")
    parser.add_argument("--top-k", type=int, default=8, help="logits to store for a character (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=Path("lightning_logs/gpt_logits"), help="for the logits")
    args = parser.parse_args()
    if min(args.teacher_steps, args.student_steps, args.top_k) < 1:
        parser.error("counts must be positive")
    return args


def main():
    args = parse_arguments()
    text = read_text(args.text)
    alphabet = "".join(sorted(set(text)))
    passages, held_out = split_passages(text, alphabet)

    def make_trainer(**options):
        hardware = {"accelerator": args.accelerator, "devices": args.devices, "strategy": args.strategy}
        return L.Trainer(**hardware, logger=False, enable_checkpointing=False, enable_model_summary=False, **options)

    def train(kind, layers, width, steps, data, **loading):
        """Both students get the same first weights and the same batches."""
        L.seed_everything(args.seed)
        model = kind(alphabet, layers, width, dropout=0.0, max_steps=steps)
        trainer = make_trainer(max_steps=steps, gradient_clip_val=1.0, limit_val_batches=0)
        trainer.fit(model, DataLoader(data, math.ceil(BATCH_SIZE / trainer.world_size), shuffle=True, **loading))
        return model, make_trainer().validate(model, DataLoader(held_out, 100), verbose=False)[0]["val_loss"]

    teacher, teacher_loss = train(Teacher, 3, 96, args.teacher_steps, passages)
    capturing = make_trainer(callbacks=[SaveLogits(args.folder, top_k=args.top_k, dtype=torch.float16, batch_dim=0)])
    capturing.predict(teacher, DataLoader(passages, 100), return_predictions=False)
    rows = load_activations(args.folder)

    _, alone_loss = train(GPT, 2, 64, args.student_steps, passages)
    pairs = rows.paired_with(passages)
    _, distilled_loss = train(Student, 2, 64, args.student_steps, pairs, collate_fn=collate_records)

    if capturing.is_global_zero:
        size = sum(path.stat().st_size for path in rows.folder.iterdir()) / (len(passages) * len(passages[0][0]))
        print(f"Stored {size:.1f} bytes a character in {rows.folder}\nValidation loss, in nats a character:")
        print(f"Teacher: {teacher_loss:.4f}\nStudent alone: {alone_loss:.4f}\nStudent distilled: {distilled_loss:.4f}")


if __name__ == "__main__":
    main()
