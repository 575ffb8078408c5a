"""A job under real torchrun agents that gains a node and loses it again."""

import json
import os
import signal
import warnings
from pathlib import Path

import pytest

import fulmen as L
from support.any_size import Noisy
from support.jobs import QUICK_IMPORTS
from support.matrix import assert_close
from support.nodes import BARE, free_port, wait_for
from support.paths import ROOT
from support.proc import needs_proc

pytestmark = needs_proc

SCRIPT = """
import json, os, signal, sys
from pathlib import Path
sys.path.append(sys.argv[1])
import fulmen as L
from support.any_size import Noisy
from support.nodes import QUIET, wait_for

NODE = os.environ["NODE"]


class Waits(Noisy):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 and not Path("signalled").exists():
            Path("alone").touch()
            wait_for("signalled")
        if self.global_step == 7 and NODE == "second":
            Path("pid").write_text(str(os.getpid()))
            Path("together").touch()
            wait_for("signalled again")
        return super().training_step(batch, batch_idx)

    def on_train_start(self):
        super().on_train_start()
        if NODE == "first":
            with open("starts", "a") as starts:
                print(json.dumps([self.trainer.world_size, self.global_step]), file=starts)


signal.signal(signal.SIGTERM, lambda *_: Path("signalled again" if NODE == "second" else "signalled").touch())
L.seed_everything(1)
checkpoint = L.callbacks.ModelCheckpoint(every_n_train_steps=2)
trainer = L.Trainer(strategy=sys.argv[2], global_batch_size=10, max_epochs=2, callbacks=[checkpoint], **QUIET)
trainer.fit(Waits(), ckpt_path="last")
trainer.save_checkpoint("final.ckpt")
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("strategy", "second_address", "ending", "last_start"),
    [
        ("ddp", "127.0.0.3", signal.SIGKILL, 6),
        ("fsdp", "127.0.0.1", signal.SIGKILL, 6),
        ("auto", "127.0.0.3", signal.SIGTERM, 8),
    ],
    ids=["killed", "killed with rank 0", "told to leave"],
)
def test_a_job_that_gains_and_loses_a_node_ends_with_the_same_weights(
    start, strategy, second_address, ending, last_start
):
    Path("script.py").write_text(QUICK_IMPORTS + SCRIPT)
    port = free_port()

    def agent(node, address):
        """Agents get their ranks in the order of their addresses. The short times only make the test faster."""
        times = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=8"
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={times}"]
        options = ["--nnodes=1:2", "--max-restarts=1", f"--local-addr={address}", *meeting]
        variables = {"NODE": node, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        return start("-m", "torch.distributed.run", *options, "script.py", str(ROOT / "tests"), strategy, **variables)

    first = agent("first", "127.0.0.2")
    wait_for("alone")
    second = agent("second", second_address)
    wait_for("together")
    second.process.send_signal(ending)
    if ending == signal.SIGKILL:
        os.kill(int(Path("pid").read_text()), ending)
    assert "range of nodes" not in first.finish()

    starts = [json.loads(line) for line in Path("starts").read_text().splitlines()]
    assert starts == [[1, 0], [2, 3], [1, last_start]]
    L.seed_everything(1)
    unbroken = Noisy()
    L.Trainer(global_batch_size=10, max_epochs=2, **BARE).fit(unbroken)
    assert_close(dict(L.load_checkpoint("final.ckpt")["state_dict"]), dict(unbroken.state_dict()))


@pytest.mark.parametrize(
    ("nodes", "shares_store", "warns"),
    [("1:4", True, True), ("1:4", False, False), ("2:2", True, False), ("2", True, False)],
)
def test_a_range_of_nodes_that_could_not_grow_gets_a_warning(monkeypatch, nodes, shares_store, warns):
    monkeypatch.setenv("PET_NNODES", nodes)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(shares_store))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        L.Trainer(**BARE)
    assert any("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in str(warning.message) for warning in caught) == warns
