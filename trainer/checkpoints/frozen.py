"""Checkpoints that leave out frozen weights, and hold their fingerprints instead.

A module's *base* is the values that its parameters had before any run changed them or loaded a checkpoint: what the
script will give it again. Only a frozen weight that still has those values is left out.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from fulmen.checkpoints.errors import CheckpointError
from fulmen.checkpoints.fingerprints import Fingerprint, has_fingerprint, is_copy_of, is_unchanged, take_fingerprints
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.names import load_module_state, module_state, plain_name, with_ties
from fulmen.utilities import rank_zero_warn


def base_of(module: nn.Module) -> dict[str, Fingerprint | None]:
    """By parameter name, its fingerprint in the base, or None if it is known to have other values now.

    It is kept on the module, so that it holds for the next Trainer too, and for a copy of the module.
    """
    return vars(module).setdefault("_fulmen_base", {})


def left_out_of(checkpoint: Mapping[str, Any]) -> dict[str, Fingerprint]:
    """The fingerprints of the weights that the checkpoint's `state_dict` leaves out."""
    return checkpoint.get("fulmen", {}).get("frozen", {})


def remember_base(module: nn.Module, weights: Mapping[str, Any], group: Group) -> None:
    """Take the fingerprints that are not known yet. Trained weights get one too, since a hook may still freeze them."""
    base = base_of(module)
    unknown = {name: parameter for name, parameter in _parameters(module).items() if name not in base}
    base.update(_fingerprints(unknown, weights, group, with_rounding=True))


@contextmanager
def noting_trained(module: nn.Module) -> Iterator[None]:
    """Around a fit that takes no fingerprints: what it trains is no base for a later one, however it ends."""

    def note() -> None:
        trained = [name for name, parameter in _parameters(module).items() if parameter.requires_grad]
        base_of(module).update(dict.fromkeys(trained))

    note()  # Hooks may freeze and unfreeze layers on the way.
    try:
        yield
    finally:
        note()


# Saving


def leave_out(module: nn.Module, weights: dict[str, Any], group: Group, prefix: str = "") -> dict[str, Fingerprint]:
    """Remove the frozen, unchanged weights from `weights`, and return their fingerprints. Every rank must call this.

    `weights` are those of the layer `prefix`. Their values are read, because a write through `.data` leaves no sign.
    """
    base = base_of(module)
    frozen = {name: parameter for name, parameter in _parameters(module).items() if not parameter.requires_grad}
    by_full_name = {prefix + name: value for name, value in weights.items()}
    candidates = {name: parameter for name, parameter in frozen.items() if base.get(name)}
    left_out = {}
    for name, present in _fingerprints(candidates, by_full_name, group, with_rounding=False).items():
        original = base[name]
        if original is not None and is_unchanged(present, original):
            left_out[name.removeprefix(prefix)] = original
            del weights[name.removeprefix(prefix)]
        else:
            base[name] = None
    if kept := [name for name, value in weights.items() if prefix + name in frozen and has_fingerprint(value)]:
        rank_zero_warn(
            f"The checkpoint holds {len(kept)} frozen weight(s), such as {kept[0]!r}, because they were trained, "
            "written to or loaded since the module was built. To have a base left out, load it into a new module "
            "before its first run."
        )
    return left_out


# Loading


def load_weights(strategy: Strategy, checkpoint: Mapping[str, Any], strict: bool, source: object) -> None:
    """Load a checkpoint's `state_dict` into the strategy's module. Every rank must call this."""
    weights = with_ties(strategy.module, checkpoint["state_dict"])
    if left_out := left_out_of(checkpoint):
        confirm_base(strategy.module_state(), weights, left_out, strategy.mesh.world, strict, source)
        note_loaded(strategy.module, weights)
    strategy.load_module_state(weights, strict and not left_out)


def load_whole_weights(
    module: nn.Module, checkpoint: Mapping[str, Any], strict: bool, source: object
) -> tuple[list[str], list[str]]:
    """The same for a module that no strategy has placed. Returns the missing names and the unexpected ones."""
    weights = checkpoint["state_dict"]
    if left_out := left_out_of(checkpoint):
        confirm_base(module_state(module), weights, left_out, Group(), strict, source)
        note_loaded(module, weights)
    result = load_module_state(module, weights, strict and not left_out)
    if result is None:  # The module has a `load_state_dict` of its own.
        return [], []
    return [name for name in result.missing_keys if plain_name(name) not in left_out], result.unexpected_keys


def note_loaded(module: nn.Module, names: Iterable[str]) -> None:
    """These come from a checkpoint that leaves out the base. So they are none of it, frozen or not."""
    base_of(module).update(dict.fromkeys(names))


def confirm_base(
    present: Mapping[str, Any],
    saved: Mapping[str, Any],
    left_out: Mapping[str, Fingerprint],
    group: Group,
    strict: bool,
    source: object,
) -> None:
    """Raise unless a module with the state `present` has the weights that were `left_out` of the state `saved`.

    With `strict`, the two together must have the module's names.
    """
    missing = [name for name in present if name not in saved and name not in left_out]
    unexpected = [name for name in (*saved, *left_out) if name not in present]
    if strict and (missing or unexpected):
        raise CheckpointError(
            f"{source} does not fit this module. Not in the checkpoint: {missing[:5]}. Not in the module: "
            f"{unexpected[:5]}. Build the same layers, or load the others with strict=False or strict_loading = False."
        )
    comparable = {name: present[name] for name in left_out if has_fingerprint(present.get(name))}
    found = take_fingerprints(comparable, group, with_rounding=False)
    # Rounding takes time, and is needed only for a weight that is in a wider type than it was.
    wider = {name: value for name, value in comparable.items() if found[name]["dtype"] not in left_out[name]["sums"]}
    found |= take_fingerprints(wider, group, with_rounding=True)
    causes = {name: _difference(found.get(name), left_out[name]) for name in left_out if name in present}
    if differing := [name for name, cause in causes.items() if cause]:
        raise CheckpointError(
            f"{source} leaves out its frozen weights, and this module has another base: {differing[0]!r} "
            f"{causes[differing[0]]} ({len(differing)} of {len(left_out)} differ). Nothing was loaded. Build the "
            "module anew, with the same pretrained weights or the same seed. To put the rest on another base, call "
            "module.load_state_dict(fulmen.load_checkpoint(path)['state_dict'], strict=False)."
        )


def _difference(present: Fingerprint | None, saved: Fingerprint) -> str:
    """Empty if the two are of one weight, perhaps in different types."""
    if present is None:
        return "has no plain values"
    if is_copy_of(present, saved) or is_copy_of(saved, present):
        return ""
    if present["shape"] != saved["shape"]:
        return f"has the shape {present['shape']}, not {saved['shape']}"
    if present["sums"].keys().isdisjoint(saved["sums"]):
        return f"is {present['dtype']}, which cannot be compared with the {saved['dtype']} that it was"
    return "has other values"


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A tied one is there under each of its names."""
    return {plain_name(name): parameter for name, parameter in module.named_parameters(remove_duplicate=False)}


def _fingerprints(
    parameters: Mapping[str, nn.Parameter], weights: Mapping[str, Any], group: Group, with_rounding: bool
) -> dict[str, Fingerprint]:
    """Of those `parameters` that are among a state's `weights`. A tied one is read once."""
    names = [name for name in parameters if has_fingerprint(weights.get(name))]
    name_of = {id(parameters[name]): name for name in names}
    found = take_fingerprints({name: weights[name] for name in name_of.values()}, group, with_rounding)
    return {name: found[name_of[id(parameters[name])]] for name in names}
