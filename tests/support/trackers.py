"""Settings that keep the clients of experiment trackers on this machine."""


def offline_wandb(folder):
    places = {f"WANDB_{name}_DIR": str(folder) for name in ("CACHE", "CONFIG", "DATA")}
    # No description of the machine: collecting one may ask a cloud's metadata service.
    quiet = {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", **places, **quiet}
