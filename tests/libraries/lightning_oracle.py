"""`python lightning_oracle.py SCRIPT` runs a script under real Lightning, with one of Fulmen's documented differences.

In Lightning, validation draws from training's random generators, so the next epoch's order depends on it.
"""

import runpy
import sys

import lightning.pytorch.loops
import pytorch_lightning.loops
from lightning.pytorch.utilities.seed import isolate_rng


def leaving_training_alone(run):
    def isolated_run(loop):
        if loop.trainer.state.fn != "fit":
            return run(loop)
        with isolate_rng():
            return run(loop)

    return isolated_run


for loops in (lightning.pytorch.loops, pytorch_lightning.loops):
    loops._EvaluationLoop.run = leaving_training_alone(loops._EvaluationLoop.run)
runpy.run_path(sys.argv[1], run_name="__main__")
