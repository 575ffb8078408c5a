"""For gpu_check.py, where lightning-utilities is not installed. It knows only the containers that the check uses."""


def apply_to_collection(data, dtype, function, wrong_dtype=(), allow_frozen=False):
    if isinstance(data, dtype) and not isinstance(data, wrong_dtype):
        return function(data)

    def apply(value):
        return apply_to_collection(value, dtype, function, wrong_dtype)

    if isinstance(data, dict):
        return type(data)({key: apply(value) for key, value in data.items()})
    if isinstance(data, list | tuple):
        return getattr(data, "_make", type(data))(map(apply, data))
    return data
