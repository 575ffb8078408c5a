"""For gpu_check.py, where lightning-utilities is not installed."""

import warnings
from functools import wraps


def rank_zero_only(function, default=None):
    @wraps(function)
    def on_first_rank(*args, **kwargs):
        return default if rank_zero_only.rank else function(*args, **kwargs)

    return on_first_rank


rank_zero_only.rank = 0
rank_zero_warn = rank_zero_only(warnings.warn)
