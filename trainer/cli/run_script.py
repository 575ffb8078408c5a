"""`fulmen run`: Python, with Fulmen in place of Lightning."""

import os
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
    if {"-E", "-I"} & {*options, arguments[0]}:
        sys.exit("error: The alias travels in PYTHONPATH, which -E and -I switch off. Leave them out.")
    command = [sys.executable, *options, *arguments]
    environment = {**os.environ, "PYTHONPATH": python_path()}
    if sys.platform == "win32":  # There `exec` would return to the shell while the script still runs.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _python_options() -> list[str]:
    """What came before `-m fulmen`, such as torchrun's `-u`."""
    given = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return given[:-2] if given[-2:] == ["-m", "fulmen"] else []
