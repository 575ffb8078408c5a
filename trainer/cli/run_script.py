"""`fulmen run`: Python, with Fulmen in place of Lightning."""

import os
import re
import shutil
import subprocess
import sys
from typing import NoReturn

from fulmen.compat.alias import python_path

SUMMARY = "run a script or a module, which gets Fulmen wherever it imports Lightning"
_HELP = f"""usage: fulmen run SCRIPT [ARGS ...]
       fulmen run -m MODULE [ARGS ...]

{SUMMARY[0].upper()}{SUMMARY[1:]}. The arguments are those of `python`."""


def run(arguments: list[str]) -> NoReturn:
    """Become a new interpreter, in which the script sets its environment before torch is imported, as it always did."""
    if not arguments:
        sys.exit(f"{_HELP}\n\nerror: Name a script, or a module after -m.")
    if arguments[0] in ("-h", "--help"):
        print(_HELP)
        sys.exit()
    options = _python_options()
    _check([*options, *arguments])
    command = [sys.executable, *options, *arguments]
    environment = {**os.environ, "PYTHONPATH": python_path()}
    if sys.platform == "win32":  # There `exec` would return to the shell while the script still runs.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _check(arguments: list[str]) -> None:
    """Refuse what would run without the alias, or would not run at all."""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):
            _check_script(argument)
            return
        # Short options may be joined, as in -uE. These four take a value, which is the rest or the next argument.
        flags, valued, value = re.findall(r"-([^-cmWX]*)([cmWX]?)(.*)", argument)[0]
        if {"E", "I"} & set(flags):
            sys.exit("error: The alias travels in PYTHONPATH, which -E and -I switch off. Leave them out.")
        if valued in ("c", "m") or argument == "-":
            return
        if valued and not value:
            next(remaining, None)


def _check_script(script: str) -> None:
    if script.endswith(".ipynb"):
        sys.exit("error: A notebook is no script. Call fulmen.alias_lightning() in its first cell.")
    if not os.path.exists(script) and (command := shutil.which(script)):
        is_python = script.startswith("python")
        remedy = "Leave it out" if is_python else f"If it is written in Python, give its path, {command}"
        sys.exit(f"error: {script} is a command, and `fulmen run` takes a script. {remedy}.")


def _python_options() -> list[str]:
    """What came before `-m fulmen`, such as torchrun's `-u`."""
    given = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return given[:-2] if given[-2:] == ["-m", "fulmen"] else []
