"""One script under Lightning's Fabric and under Fulmen's."""

import inspect
import os

import pytest

import fulmen as L
from support.matrix import assert_close
from support.models.fabric import ALONE, lightning_script, make


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-mixed", 2e-2), ("bf16-true", 2e-2)])
def test_a_lightning_script_gives_the_same_and_its_checkpoint_resumes(precision, tolerance):
    import lightning  # not at the top, for every rank imports this file

    for path in (None, "theirs.ckpt"):
        theirs, ours = (
            lightning_script(library.Fabric(accelerator="cpu", precision=precision), path) for library in (lightning, L)
        )
        assert_close(ours, theirs, tolerance)
        os.replace("lightning.fabric.fabric.ckpt", "theirs.ckpt")


def test_the_signatures_are_lightnings():
    import lightning

    absent = {"accelerator", "run", "sharded_model"}
    for name, theirs in vars(lightning.Fabric).items():
        if name[0] != "_" and name not in absent:
            assert name in dir(make(ALONE)), name
            if callable(theirs):
                wanted, offered = (
                    inspect.signature(getattr(library.Fabric, name)).parameters for library in (lightning, L)
                )
                wanted = {
                    key: parameter.default
                    for key, parameter in wanted.items()
                    if key not in ("_reapply_compile", "function")
                }
                assert [(key, offered[key].default) for key in offered if key in wanted] == list(wanted.items()), name
