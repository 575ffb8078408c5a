"""For gpu_check.py, where lightning-utilities is not installed."""

from inspect import unwrap


def is_overridden(name, instance, parent):
    method = getattr(instance, name, None)
    return method is not None and unwrap(method).__code__ is not unwrap(getattr(parent, name)).__code__
