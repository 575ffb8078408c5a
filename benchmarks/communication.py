"""How much each strategy communicates, and how well it hides that, beside torch's own engines.

python benchmarks/communication.py
python benchmarks/communication.py --parts slow --only ddp fsdp --steps 10

exchanges  Collectives of a step that carry neither weights nor gradients, with 8 and with 32 blocks.
bytes      What all ranks send in a step, over what a ring needs: one all-reduce, and for fsdp one more all-gather.
slow       Step time over compute time, on a link where one all-reduce of the gradients takes nearly a step's compute.
           Blocks sleep instead of computing, as an accelerator's host does, so the ranks need not have a core each.
tiny       Step time with 100 tiny layers on the plain loopback.

The ranks run in a network namespace of their own, whose loopback counts the bytes and is slowed down by `tc`. This
needs Linux with `unshare`, `ip` and `tc`, and either root or user namespaces.
"""

import argparse
import os
import shutil
import subprocess
import sys

PARTS = ["exchanges", "bytes", "slow", "tiny"]
#: Holds the name of the namespace that the benchmark was started in, which it must never slow down.
OUTER_NAMESPACE = "FULMEN_BENCHMARK_OUTER_NAMESPACE"


def enter_network_namespace():
    """Start this program again in a new namespace, unless it is in one already."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [tool for tool in ("unshare", "ip", "tc") if shutil.which(tool) is None]:
        sys.exit(f"This benchmark needs Linux with util-linux and iproute2. Not found: {', '.join(missing)}.")
    namespace = os.readlink("/proc/self/ns/net")
    if os.environ.setdefault(OUTER_NAMESPACE, namespace) != namespace:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    shape = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1gbit", "burst", "1mb", "limit", "1mb"]
    trial = subprocess.run([*unshare, *shape], capture_output=True, text=True)
    if trial.returncode:
        sys.exit(
            f"This benchmark cannot make a network namespace with a slow link here: {trial.stderr.strip()}\n"
            "Run it as root or allow user namespaces, on a kernel with sch_tbf. A container needs --privileged."
        )
    os.execvp("unshare", [*unshare, sys.executable, *sys.argv])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the contestants with one of these in their names")
    parser.add_argument("--ranks", type=int, default=4, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of a round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=1, help="in each, all take a turn (default: %(default)s)")
    model = parser.add_argument_group("the model of bytes and slow")
    model.add_argument("--blocks", type=int, default=16, help="(default: %(default)s)")
    model.add_argument("--width", type=int, default=512, help="of a block's square weight (default: %(default)s)")
    model.add_argument("--bucket-mb", type=float, default=4, help="for all contestants (default: %(default)s)")
    model.add_argument("--compute", type=float, default=0.4, help="seconds a step sleeps (default: %(default)s)")
    args = parser.parse_args()
    if args.ranks < 2 or min(args.steps, args.rounds, args.blocks, args.width, args.bucket_mb, args.compute) <= 0:
        parser.error("give at least 2 ranks, and positive numbers")
    enter_network_namespace()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")  # The profiler announces each start.

    import communication_parts  # only now, so that torch is imported once

    communication_parts.run(args)


if __name__ == "__main__":
    main()
