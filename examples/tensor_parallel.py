"""Train the GPT of gpt.py with tensor parallel and sharding together: 2 x 2 processes, by default on the CPU.

python examples/tensor_parallel.py
python examples/tensor_parallel.py --sequence-parallel
python examples/tensor_parallel.py --devices 1 --tensor-parallel-size 1    # the same run on one device
"""

import argparse
import runpy
from pathlib import Path

from torch.utils.data import DataLoader

import fulmen as L

gpt = runpy.run_path(str(Path(__file__).with_name("gpt.py")))
GPT = gpt["GPT"]

PLAN = {
    "blocks.*.query_key_value": "qkv_colwise",  # each rank attends with its share of the heads
    "blocks.*.attention_output": "rowwise",
    "blocks.*.mlp.1": "colwise",
    "blocks.*.mlp.3": "rowwise",
    "characters": "embedding_rowwise",  # one weight with the head, so both split it by character
    "head": "vocabulary_colwise",  # the loss never gathers the logits
}
# Between the split layers, each rank now keeps only its share of the positions.
SEQUENCE_PLAN = PLAN | {
    "blocks.0": "scatter_sequence",
    "blocks.*.attention_norm": "sequence_parallel",
    "blocks.*.query_key_value": ["gather_sequence", "qkv_colwise"],
    "blocks.*.attention_output": "rowwise_scatter_sequence",
    "blocks.*.mlp.0": "sequence_parallel",
    "blocks.*.mlp.1": ["gather_sequence", "colwise"],
    "blocks.*.mlp.3": "rowwise_scatter_sequence",
    "blocks.*.dropout": "sequence_parallel",
    "norm": "gather_sequence",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="cpu", help="cpu or cuda")
    parser.add_argument("--devices", type=int, default=4, help="processes in all (default: %(default)s)")
    parser.add_argument("--tensor-parallel-size", type=int, default=2, help="for each batch (default: %(default)s)")
    parser.add_argument("--sequence-parallel", action="store_true", help="split the activations between layers too")
    parser.add_argument("--max-steps", type=int, default=200, help="updates in all (default: %(default)s)")
    args = parser.parse_args()

    text = gpt["read_text"](None)
    alphabet = "".join(sorted(set(text)))
    train_passages, validation_passages = gpt["split_passages"](text, alphabet)
    train, validation = DataLoader(train_passages, 8, shuffle=True), DataLoader(validation_passages, 8)

    L.seed_everything(0)
    model = GPT(alphabet, layers=3, width=128, dropout=0.1, max_steps=args.max_steps)
    strategy = L.strategies.ModelParallelStrategy(
        tensor_parallel_size=args.tensor_parallel_size,
        plan=SEQUENCE_PLAN if args.sequence_parallel else PLAN,
        sharded=True,
    )
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=strategy,
        global_batch_size=16,  # the same batches and the same dropout on any number of devices
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
    )
    trainer.fit(model, train)
    [metrics] = trainer.validate(model, validation, verbose=False)
    if trainer.is_global_zero:
        print(f"Validation loss: {metrics['val_loss']:.4f} nats a character")


if __name__ == "__main__":
    main()
