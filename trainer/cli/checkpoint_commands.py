"""`fulmen inspect` and `fulmen export`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fulmen.callbacks.averages.posthoc.reconstruct import Reconstruction
from fulmen.callbacks.averages.posthoc.runs import holds_snapshots, index_file
from fulmen.callbacks.averages.reading import averages_in, posthoc_states
from fulmen.checkpoints import storage
from fulmen.checkpoints.export import export_checkpoint, with_average, write_export
from fulmen.checkpoints.frozen import left_out_of
from fulmen.checkpoints.io import open_checkpoint
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.common.tree import map_leaves
from fulmen.utilities import rank_zero_warn

#: The most characters of a hyperparameter's value that are shown.
_WIDTH = 100


def add_subcommands(subcommands: Any) -> None:
    inspecting = subcommands.add_parser("inspect", help="show a checkpoint's step, sizes, hyperparameters and averages")
    exporting = subcommands.add_parser("export", help="write a checkpoint as one .ckpt or .safetensors file")
    for parser, function in ((inspecting, inspect), (exporting, export)):
        parser.set_defaults(function=function)
        parser.add_argument("checkpoint", help="a .ckpt file or a sharded folder")
        parser.add_argument(
            "--weights_only",
            type=str.lower,
            choices=["true", "false"],
            default="true",
            help="false also reads Python objects, which can run code: only for a file that you trust",
        )
    exporting.add_argument("out", help="a name that ends in .ckpt, or in .safetensors for the weights alone")
    exporting.add_argument(
        "--ema", nargs="?", const=True, default=False, metavar="NAME", help="write the averaged weights"
    )
    exporting.add_argument(
        "--sigma_rel",
        action="append",
        metavar="[NETWORK=]WIDTH",
        help="write the average of this width, from a PostHocEMA's snapshots; their folder may replace the checkpoint",
    )
    exporting.add_argument(
        "--step", action="append", metavar="[NETWORK=]STEP", help="with --sigma_rel: a stored step, not the newest"
    )
    exporting.add_argument("--snapshots", metavar="FOLDER", help="with --sigma_rel: where they are, if they have moved")
    exporting.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def inspect(checkpoint: str, weights_only: str) -> None:
    content = open_checkpoint(checkpoint, weights_only == "true", loads=())
    rows = list(_describe(storage.resolve(checkpoint).readable(), content))
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{label:{width}}  {text}".rstrip())


def export(checkpoint: str, out: str, ema: bool | str, overwrite: bool, weights_only: str, **posthoc: Any) -> None:
    if not out.endswith((".ckpt", ".safetensors")):
        raise ConfigurationError(f"The ending of {out} names no format. End it in .ckpt or .safetensors.")
    destination = storage.resolve(out)
    if destination.exists() and not overwrite:
        raise ConfigurationError(f"{out} exists. Choose another name, or pass --overwrite.")
    is_snapshots = holds_snapshots(storage.resolve(checkpoint))
    if posthoc.get("sigma_rel"):
        content = {} if is_snapshots else _open_for_width(checkpoint, weights_only == "true")
        what = _export_width(checkpoint, content, out, ema, **posthoc)
    elif is_snapshots or any(posthoc.values()):
        raise ConfigurationError("Snapshots, --step and --snapshots need a width. Add one, such as --sigma_rel 0.075.")
    else:
        export_checkpoint(checkpoint, out, ema=ema, weights_only=weights_only == "true")
        what = "averaged weights" if ema else "live weights"
    print(f"Wrote {out}: {what}, {size_text(destination.size())}")


def _open_for_width(path: str, weights_only: bool) -> dict[str, Any]:
    place = storage.resolve(path).readable()
    if place.is_folder() and not place.is_whole():
        raise ConfigurationError(f"{path} holds no snapshots and is no checkpoint. Give a PostHocEMA's dirpath.")
    checkpoint = open_checkpoint(path, weights_only, loads=())
    if not any(state["run"] for state in posthoc_states(checkpoint)):
        raise ConfigurationError(f"{path} was not trained with a PostHocEMA, or lacks its state. Give its dirpath.")
    return checkpoint


def _export_width(
    path: str, checkpoint: dict[str, Any], out: str, ema: bool | str, sigma_rel: list[str], step: Any, snapshots: Any
) -> str:
    """`checkpoint` is empty if `path` is the snapshots themselves. Returns what has been written, in words."""
    widths, steps = _by_network("--sigma_rel", sigma_rel, float), step and _by_network("--step", step, int)
    until = None
    if checkpoint:
        states = {state["name"]: state for state in posthoc_states(checkpoint)}
        if isinstance(ema, str):
            require_choice("ema", ema, states)
        elif len(states) > 1:
            raise ConfigurationError(f"{path} holds the PostHocEMAs {list(states)}. Choose one with --ema NAME.")
        state = states[ema] if isinstance(ema, str) else next(iter(states.values()))
        index = index_file(storage.resolve(snapshots or state["dirpath"]), state["run"])
        if not index.exists():
            raise ConfigurationError(f"The snapshots of {path} are not at {index}. Give their folder as --snapshots.")
        path, until = index.path, state["profiles"][0]["steps"]
    elif snapshots or isinstance(ema, str):
        raise ConfigurationError(f"{path} is the snapshots already. Leave out --snapshots and --ema.")
    reconstruction = Reconstruction(path, steps, until)
    if until and not steps and any(until.get(name, 0) > count for name, count in reconstruction.steps.items()):
        rank_zero_warn(
            "The checkpoint lies between two snapshots, so this is the average at the earlier one. Save checkpoints "
            "at multiples of every_n_steps, or export a tracked width at the checkpoint's own step with --ema NAME."
        )
    content = with_average(checkpoint, reconstruction.state_dict(widths))
    # The snapshot need not be from the checkpoint's step.
    write_export({key: value for key, value in content.items() if key not in ("epoch", "global_step")}, out)
    reached = (f"{count} of {name}" if name else str(count) for name, count in reconstruction.steps.items())
    return f"the average of the width {', '.join(sigma_rel)} at step {', '.join(reached)}"


def _by_network(option: str, given: list[str], convert: Callable[[str], Any]) -> Any:
    """One number, or a dict of those that are given as NETWORK=NUMBER."""
    pairs = [text.rpartition("=") for text in given]
    try:
        values = {network: convert(number) for network, _, number in pairs}
    except ValueError:
        values = {}
    if len(values) < len(given) or ("" in values and len(values) > 1):
        raise ConfigurationError(
            f"{option} {' '.join(given)} is not valid. Give one number, or NETWORK=NUMBER once for each sub-network."
        )
    return values.get("", values)


def _describe(place: storage.StoragePath, checkpoint: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The label and the text of each row that `inspect` prints."""
    if place.is_folder():
        yield "Checkpoint", f"a sharded folder, {size_text(sum(child.size() for child in place.children()))}"
    else:
        yield "Checkpoint", f"one file, {size_text(place.size())}"
    yield "Step", str(checkpoint.get("global_step", "not stored"))
    yield "Epoch", str(checkpoint.get("epoch", "not stored"))
    yield "Weights", _sizes(checkpoint["state_dict"])
    if left_out := left_out_of(checkpoint):
        values = sum(math.prod(fingerprint["shape"]) for fingerprint in left_out.values())
        yield "Left out", f"{values:,} values in {len(left_out):,} frozen tensors, which the module must bring"
    optimizers = checkpoint.get("optimizer_states", [])
    for state in optimizers:
        rates = dict.fromkeys(f"{float(group['lr']):g}" for group in state.get("param_groups", []) if group.get("lr"))
        sizes = _sizes(state.get("state", state))
        yield "Optimizer", f"{sizes}; lr {', '.join(rates)}" if rates else sizes
    if fabric := checkpoint.get("fulmen", {}).get("fabric"):  # The script has chosen its own keys.
        yield "Fabric's entries", ", ".join(map(repr, fabric["keys"]))
    elif not optimizers:
        yield "Optimizer", "none, so there is nothing to resume"
    averages = averages_in(checkpoint)
    for name, state in averages.items():
        yield f"Average {name!r}", _sizes([state["parameters"], state["buffers"]])
    if not averages:
        yield "Average", "the weights themselves" if "averaging_state" in checkpoint else "none"
    yield from _section("Hyperparameters", checkpoint.get("hyper_parameters"))
    yield from _section("Data hyperparameters", checkpoint.get("datamodule_hyper_parameters"))
    metrics = checkpoint.get("fulmen", {}).get("metrics", {})
    yield from _section("Metrics", {name: float(f"{float(value):.6g}") for name, value in metrics.items()})


def _section(title: str, values: Any) -> Iterator[tuple[str, str]]:
    if not values:
        return
    yield title, ""
    by_name = values if isinstance(values, Mapping) else vars(values)
    for name, value in by_name.items():
        label = str(name) if str(name).isprintable() else repr(name)
        text = repr(value).replace("\n", " ")
        if len(text) > _WIDTH:
            text = text[: _WIDTH - 3] + "..."
        yield f"  {label}", text


def _sizes(state: Any) -> str:
    tensors: list[Tensor] = []  # A tied weight counts under each of its names, as in a state dict.
    map_leaves(state, Tensor, tensors.append)
    if not tensors:
        return "no tensors"
    types = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    values = sum(tensor.numel() for tensor in tensors)
    size = sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)
    return f"{values:,} values in {len(tensors):,} tensors, {size_text(size)}, {' and '.join(types)}"
