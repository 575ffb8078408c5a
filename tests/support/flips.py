"""Damage to files, one bit at a time."""

import random
from collections import Counter
from pathlib import Path

import pytest

flip_counts = pytest.mark.parametrize("count", [24, pytest.param(300, marks=pytest.mark.thorough)])


def flip(file, position, bit=0):
    with open(file, "r+b") as stream:
        stream.seek(position)
        [byte] = stream.read(1)
        stream.seek(position)
        stream.write(bytes([byte ^ 1 << bit]))


def files_of(path):
    return sorted(file for file in [Path(path), *Path(path).rglob("*")] if file.is_file())


def flip_in_values(path, tensor):
    """Flip a low bit of the tensor's last value, wherever `path` holds its last row. Returns that file."""
    values = tensor[-1].numpy().tobytes()
    [file] = [file for file in files_of(path) if values in file.read_bytes()]
    flip(file, file.read_bytes().index(values) + len(values) - tensor.itemsize)
    return file


def assert_no_flip_is_silent(path, count, checks, error_type):
    """After each flip, each of `checks` must pass, or raise an error that names the file."""
    generator, outcomes = random.Random(0), Counter()
    for _ in range(count):
        file = generator.choice(files_of(path))
        place = generator.randrange(file.stat().st_size), generator.randrange(8)
        flip(file, *place)
        for check in checks:
            try:
                check()
                outcomes["unharmed"] += 1
            except error_type as error:
                assert str(file) in str(error), (file, place)
                outcomes["refused"] += 1
        flip(file, *place)
    print(f"{path}, {count} flips, {len(checks)} readers: {dict(outcomes)}")
    assert outcomes["refused"]
