"""Run the CUDA tests, then measure step time and peak memory beside a plain loop and Lightning, and print one table.

It runs from the checkout, installs nothing and uses no network. It needs torch 2.11 or newer, pytest, and the PyYAML,
tqdm, safetensors and NumPy that come with transformers. It uses every GPU that it sees.
"""

import argparse
import faulthandler
import os
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
STRATEGIES = ["auto", "offload", "disk", "ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_offload"]
COLUMNS = ("Check", "Devices", "Precision", "Step", "Over plain loop", "Peak memory", "Result")
OUT_OF_TIME = "not run: out of time"
#: Of the time limit. The measurements get the rest.
SHARE_OF_TESTS = 0.6


def use_checkout(scratch):
    """Make this checkout's Fulmen importable, also in child processes. Returns the libraries that got a stand-in."""
    missing = [path for path in sorted((BENCHMARKS / "stand_ins").iterdir()) if find_spec(path.name) is None]
    for path in missing:
        shutil.copytree(path, scratch / "stand_ins" / path.name)
    folders = [str(folder) for folder in (ROOT / ".src", ROOT / "tests", BENCHMARKS, scratch / "stand_ins")]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    return [path.name for path in missing]


class GPUTests:
    """A pytest plugin that keeps the tests which need a GPU, or on the CPU their variants for it, and counts them."""

    def __init__(self, device, strategies, deadline):
        self.device, self.strategies, self.deadline = device, strategies, deadline
        self.outcomes = defaultdict(Counter)

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(self.is_wanted, items)

    def is_wanted(self, item):
        from support.gpus import needs_cuda, needs_two_gpus

        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("strategy", self.strategies[0]) not in self.strategies:
            return False
        if self.device == "cpu":
            return parameters.get("kind") == "cpu"
        return any(mark in (needs_cuda.mark, needs_two_gpus.mark) for mark in item.iter_markers("skipif"))

    def pytest_runtest_setup(self):
        import pytest

        if time.monotonic() > self.deadline:
            pytest.skip(OUT_OF_TIME.removeprefix("not run: "))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcome = report.longrepr[2].replace("Skipped:", "not run:") if report.skipped else report.outcome
            self.outcomes[Path(report.location[0]).name][outcome] += 1

    def pytest_collectreport(self, report):
        if report.failed:
            self.outcomes[Path(report.nodeid).name]["failed"] += 1


def run_tests(device, strategies, deadline, scratch):
    """A row for each file of tests, and whether all went well."""
    import pytest

    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "from support.gpus " in path.read_text()]
    plugin = GPUTests(device, strategies, deadline)
    options = ["-q", "--tb=short", "--disable-warnings", "--continue-on-collection-errors", "--override-ini=addopts="]
    options += ["-p", "no:cacheprovider", f"--basetemp={scratch / 'tests'}"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's plugins are no part of the check.
    status = pytest.main([*options, *map(str, files)], [plugin])
    rows = [
        (name, "", "", "", "", "", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for name, counts in plugin.outcomes.items()
    ]
    return rows, status == 0 and not any(counts[OUT_OF_TIME] for counts in plugin.outcomes.values())


def run_measurements(device, devices, strategies, deadline):
    """A row for each contestant and precision, and whether all went well."""
    import gpu_figures

    from support.ranks import RankFailure, run_ranks

    rows, is_good, plain = [], True, {}
    for name, world in gpu_figures.contestants(strategies, devices):
        label = name if name in gpu_figures.PEERS else f"Fulmen {name}"
        results, problem = {}, ""
        if name == "Lightning" and gpu_figures.lightning_package() is None:
            problem = "not run: not installed"
        elif time.monotonic() > deadline:
            problem, is_good = OUT_OF_TIME, False
        else:
            print(f"Measuring {label} on {world} device(s)", flush=True)
            try:
                by_rank = run_ranks(world, gpu_figures.measure, name, device, timeout=deadline - time.monotonic())
                results = gpu_figures.slowest_and_fullest(by_rank)
            except RankFailure as failure:
                print(failure)
                problem, is_good = "failed: see above", False
        if problem:
            rows.append((label, world, "", "", "", "", problem))
        for precision, figures in results.items():
            if name == "Plain loop":
                plain[world, precision] = figures
            reference = plain.get((world, precision))
            is_same = reference is None or abs(figures.loss - reference.loss) <= 0.02 * reference.loss
            is_good &= is_same
            ratio = "" if reference is None else f"{figures.seconds / reference.seconds:.2f}x"
            peak = "" if figures.peak_bytes is None else f"{figures.peak_bytes / 2**20:.0f} MiB"
            result = f"loss {figures.loss:.3f}" + ("" if is_same else ", failed: not the plain loop's")
            rows.append((label, world, precision, f"{1000 * figures.seconds:.1f} ms", ratio, peak, result))
    return rows, is_good


def print_table(rows):
    rows = [list(map(str, row)) for row in (COLUMNS, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries the check itself")
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, choices=STRATEGIES)
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not over by then is reported as not run")
    arguments, start = parser.parse_args(), time.monotonic()
    seconds = 60 * arguments.minutes
    with tempfile.TemporaryDirectory(prefix="fulmen-gpu-check-") as folder:
        stand_ins = use_checkout(Path(folder))
        os.chdir(folder)
        faulthandler.dump_traceback_later(max(seconds + 20, 120), exit=True)  # for a test that hangs in this process
        import torch

        if arguments.device == "cuda" and not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} finds no GPU. To try the check itself, pass --device cpu.")
        devices = torch.cuda.device_count() if arguments.device == "cuda" else 2
        tests_end = start + SHARE_OF_TESTS * seconds
        tests, have_passed = run_tests(arguments.device, arguments.strategies, tests_end, Path(folder))
        figures, were_measured = run_measurements(arguments.device, devices, arguments.strategies, start + seconds)
        os.chdir(ROOT)

    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU, whose figures say nothing of a GPU"
    print(f"\ntorch {torch.__version__} on {hardware}\n")
    print_table([*tests, *figures])
    if devices == 1:
        print("\nOn one GPU, no gradient or weight travels between ranks. That needs two GPUs.")
    if stand_ins:
        print(f"\nNot installed, and replaced by benchmarks/stand_ins: {', '.join(stand_ins)}")
    is_good = have_passed and were_measured
    print(f"\n{'Passed' if is_good else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
