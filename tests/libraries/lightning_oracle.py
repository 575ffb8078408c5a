"""`python lightning_oracle.py SCRIPT` runs a script under real Lightning, with two of Fulmen's documented differences.

In Lightning, validation and the summary's forward pass draw from training's random generators.
"""

import runpy
import sys

import lightning.pytorch.loops
import lightning.pytorch.utilities.model_summary
import pytorch_lightning.loops
import pytorch_lightning.utilities.model_summary
from lightning.pytorch.utilities.seed import isolate_rng


def leaving_training_alone(run):
    def isolated_run(loop):
        if loop.trainer.state.fn != "fit":
            return run(loop)
        with isolate_rng():
            return run(loop)

    return isolated_run


for package in (lightning.pytorch, pytorch_lightning):
    loop, summary = package.loops._EvaluationLoop, package.utilities.model_summary.ModelSummary
    loop.run = leaving_training_alone(loop.run)
    summary._forward_example_input = isolate_rng()(summary._forward_example_input)
runpy.run_path(sys.argv[1], run_name="__main__")
