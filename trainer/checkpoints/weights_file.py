"""A `.safetensors` file of weights. Fulmen's exports have a checksum of each tensor in the file's metadata."""

import json
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch import Tensor

from fulmen.checkpoints.checksums import CHECKSUMS_VERSION, Record
from fulmen.checkpoints.lazy import tensor_in_file
from fulmen.checkpoints.storage import StoragePath

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
#: The file begins with the length of its JSON header, in this many bytes.
_PREFIX_BYTES = 8
_CHECKSUMS_KEY = f"fulmen_checksums_{CHECKSUMS_VERSION}"
_FROZEN_KEY = "fulmen_frozen_1"


def safetensors_bytes(weights: dict[str, Tensor], left_out: dict[str, Any]) -> bytes:
    """The content of a file with these contiguous tensors, and the fingerprints of those that are `left_out`."""
    from safetensors.torch import save

    checksums = {name: crc32(tensor.detach().view(-1).view(torch.uint8).numpy()) for name, tensor in weights.items()}
    metadata = {"format": "pt", _CHECKSUMS_KEY: json.dumps(checksums)}
    return save(weights, metadata | ({_FROZEN_KEY: json.dumps(left_out)} if left_out else {}))


def open_safetensors(file: StoragePath) -> tuple[dict[str, Tensor], list[Record], dict[str, Any]]:
    """Each tensor of the file, to be read when it is used; their records if it has checksums; what it leaves out.

    The library's `safe_open` cannot do this. It opens no URL. By default it maps the whole file, which counts toward
    the memory limits that offload must keep, and with `backend="pread"` it reads a whole tensor for each slice.
    """
    file_size = file.size()
    with file.open_range(0, _PREFIX_BYTES) as stream:
        header_length = int.from_bytes(stream.read(_PREFIX_BYTES), "little")
    if header_length > file_size:
        raise ValueError("its header is longer than it is")
    with file.open_range(_PREFIX_BYTES, header_length) as stream:
        header = json.loads(stream.read(header_length))
    metadata = header.pop("__metadata__", None) or {}
    checksums = json.loads(metadata.get(_CHECKSUMS_KEY, "{}"))
    if checksums and checksums.keys() != header.keys():
        raise ValueError(f"its tensors and its checksums differ in {sorted(checksums.keys() ^ header.keys())[:5]}")
    tensors, records = {}, {}
    for name, entry in header.items():
        template = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
        start, end = (_PREFIX_BYTES + header_length + offset for offset in entry["data_offsets"])
        if end - start != template.nbytes or end > file_size:
            raise ValueError(f"{name} is not whole")
        if checksums:
            records[name] = Record(file, name, start, end - start, checksums[name])
        tensors[name] = tensor_in_file(file, start, template, records.get(name))
    return tensors, list(records.values()), json.loads(metadata.get(_FROZEN_KEY, "{}"))
