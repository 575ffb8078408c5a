"""Pins what commit 20ea10d released. Never edit this folder: if a test here fails, the change breaks users.

It uses public names only, and nothing from the rest of tests/. Later releases get files of their own.
"""

import sys
from pathlib import Path

# The pickles and the config name `compat_models`, whatever pytest's import mode is.
sys.path.insert(0, str(Path(__file__).parent))
