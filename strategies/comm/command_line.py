"""The command line of a copy of the running script."""

import sys
import traceback


def for_copy() -> list[str]:
    return [sys.executable, *_with_hydra_folder(sys.orig_argv[1:])]


def _with_hydra_folder(arguments: list[str]) -> list[str]:
    """Hydra names a run's folder by the clock, so each copy would make one of its own, and work and save in it."""
    if not any(frame.f_globals.get("__name__") == "hydra.main" for frame, _ in traceback.walk_stack(None)):
        return arguments
    hydra = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
    section = "sweep" if "num" in hydra.job else "run"
    folder = str(hydra[section].dir).replace("'", "\\'")
    overrides = [f"hydra.{section}.dir='{folder}'", "hydra.output_subdir=null"]
    # Hydra takes overrides only in one unbroken row, and the last of a name wins.
    first = len(arguments) - len(sys.argv) + 1
    row = [index for index in range(max(first, 0), len(arguments)) if _is_override(arguments[index])]
    end = row[-1] + 1 if row else len(arguments)
    return [*arguments[:end], *overrides, *arguments[end:]]


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))
