"""The `fulmen` command. Only the subcommands that read a config need jsonargparse."""

import argparse
import os
import sys

import fulmen
from fulmen.checkpoints.errors import CheckpointError
from fulmen.cli import checkpoint_commands, run_script
from fulmen.strategies.common.errors import ConfigurationError

#: The subcommands of `run_commands.Command`, for the help.
RUNS = {
    "fit": "train a module from a config",
    "validate": "run its validation_step over the validation data",
    "test": "run its test_step over the test data",
    "predict": "run its predict_step over the prediction data",
    "check": "try a few updates of that fit, and report what is wrong with it",
    "plan": "print the memory that it would take under each strategy",
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    first = arguments[0].partition("=")[0] if arguments else None
    if first == "run":
        run_script.run(arguments[1:])
    if first in (*RUNS, "-c", "--config"):
        _run_config(arguments)
        return
    parser = argparse.ArgumentParser(prog="fulmen", epilog="Each subcommand has its own --help.")
    parser.add_argument("--version", action="version", version=f"fulmen {fulmen.__version__}")
    subcommands = parser.add_subparsers(required=True, title="subcommands", metavar="SUBCOMMAND")
    subcommands.add_parser("run", help=run_script.SUMMARY)
    for name, summary in RUNS.items():
        subcommands.add_parser(name, help=summary)
    checkpoint_commands.add_subcommands(subcommands)
    options = vars(parser.parse_args(arguments))
    try:
        options.pop("function")(**options)
    except (ConfigurationError, CheckpointError, OSError) as error:
        sys.exit(f"error: {error}".replace("weights_only=False", "--weights_only=false"))


def _run_config(arguments: list[str]) -> None:
    try:
        from fulmen.cli.run_commands import Command
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    if os.getcwd() not in sys.path:  # As under `python -m`, a class_path finds the user's files.
        sys.path.insert(0, os.getcwd())
    try:
        Command(args=arguments, parser_kwargs={"prog": "fulmen"})
    except (ConfigurationError, CheckpointError) as error:  # The user's own exceptions keep their traceback.
        sys.exit(f"error: {error}")
