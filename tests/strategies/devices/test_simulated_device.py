"""The simulated device finds what would go wrong on a GPU: each fault here, and none once it is mended."""

import torch
import torch.distributed as dist

from support.simulated_device import NAME, OnSimulatedDevice, ledger, on_simulated_device


def pinned():
    return torch.empty(4, pin_memory=True).fill_(1)


def computing_before_an_upload_ends(device_module, is_mended):
    side = device_module.Stream()
    with device_module.stream(side):
        values = pinned().to(NAME, non_blocking=True)
    values.record_stream(device_module.current_stream())
    if is_mended:
        device_module.current_stream().wait_stream(side)
    values.sum()


def freeing_what_another_stream_reads(device_module, is_mended):
    side, values = device_module.Stream(), torch.ones(4, device=NAME)
    side.wait_stream(device_module.current_stream())
    with device_module.stream(side):
        values.sum()
    if is_mended:
        values.record_stream(side)


def reading_before_a_download_ends(device_module, is_mended):
    host = pinned().copy_(torch.ones(4, device=NAME), non_blocking=True)
    if is_mended:
        device_module.current_stream().record_event().synchronize()
    host[1:].sum()


def overwriting_the_source_of_an_upload(device_module, is_mended):
    early, host = device_module.current_stream().record_event(), pinned()
    host.to(NAME, non_blocking=True)
    (device_module.current_stream().record_event() if is_mended else early).synchronize()
    host.zero_()


def reading_before_a_collective_ends(device_module, is_mended):
    values = torch.ones(4, device=NAME)
    work = dist.all_reduce(values[:2], async_op=True)
    (values[2:] if is_mended else values).sum()
    work.wait()
    assert values.tolist() == [2, 2, 1, 1]


def waiting_for_a_collective_on_another_stream(device_module, is_mended):
    values = torch.ones(4, device=NAME)
    values.record_stream(side := device_module.Stream())
    work = dist.all_reduce(values, async_op=True)
    with device_module.stream(None if is_mended else side):
        work.wait()
    values.sum()


def overwriting_what_a_collective_sends(device_module, is_mended):
    part, whole = torch.ones(2, device=NAME), torch.empty(4, device=NAME)
    work = dist.all_gather(list(whole.split(2)), part, async_op=True)
    part.sum() if is_mended else part.zero_()
    work.wait()


FAULTS = [
    computing_before_an_upload_ends,
    freeing_what_another_stream_reads,
    reading_before_a_download_ends,
    overwriting_the_source_of_an_upload,
    reading_before_a_collective_ends,
    waiting_for_a_collective_on_another_stream,
    overwriting_what_a_collective_sends,
]


def count_races(setup):
    setup.trainer().strategy.connect()
    counts = {}
    for fault in FAULTS:
        for is_mended in (False, True):
            fault(torch.get_device_module(NAME), is_mended)
            counts[fault.__name__, is_mended] = len(ledger.races)
            ledger.races.clear()
    return counts


def test_each_kind_of_race_is_found():
    for counts in OnSimulatedDevice("ddp", 2).run(count_races):
        assert counts == {(fault.__name__, is_mended): 1 - is_mended for fault in FAULTS for is_mended in (False, True)}


def count_waits(device):
    values, device_module = torch.ones(4, device=device), torch.get_device_module(device)
    actions = {
        "item": lambda: values.sum().item(),
        "mask": lambda: values[values > 0],
        "blocking upload": lambda: torch.tensor([1.0], device=device),
        "download to ordinary memory": lambda: torch.empty(4).copy_(values, non_blocking=True),
        "stream": device_module.current_stream().synchronize,
        "device": device_module.synchronize,
        "no wait: arithmetic": lambda: values * torch.tensor(2.0),
        "no wait: upload": lambda: torch.ones(4).to(device, non_blocking=True),
        "no wait: download": lambda: pinned().copy_(values, non_blocking=True),
        "no wait: layout": lambda: torch.empty_like(values, device="meta"),
    }
    counts = {}
    for name, action in actions.items():
        ledger.waits.clear()
        action()
        counts[name] = len(ledger.waits)
    return counts


def test_each_kind_of_wait_is_counted():
    counts = on_simulated_device(count_waits)
    assert counts == {name: 0 if name.startswith("no wait") else 1 for name in counts}
