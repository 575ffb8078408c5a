"""For gpu_check.py, where isal is not installed: the same checksums, more slowly."""

from zlib import crc32

_ZEROS = bytes(2**20)


def crc32_combine(first, second, second_length):
    """A CRC is affine in its starting value, so zeros can stand for the second part."""
    of_zeros = 0
    for start in range(0, second_length, len(_ZEROS)):
        zeros = _ZEROS[: second_length - start]
        first, of_zeros = crc32(zeros, first), crc32(zeros, of_zeros)
    return first ^ of_zeros ^ second
