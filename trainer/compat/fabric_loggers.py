"""The loggers under the names of Lightning's Fabric, whose first argument is called `root_dir`.

Their own names differ, so that `TensorBoardLogger` in a config can mean only one class.
"""

import os
from typing import Any

from fulmen import loggers


class FabricCSVLogger(loggers.CSVLogger):
    def __init__(self, root_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().__init__(root_dir, *args, **kwargs)


class FabricTensorBoardLogger(loggers.TensorBoardLogger):
    def __init__(self, root_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().__init__(root_dir, *args, **kwargs)
