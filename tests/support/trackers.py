"""Settings that keep the clients of experiment trackers on this machine."""

QUIET_CLIENTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # They would be asked of a cloud's metadata service.
    "COMET_AUTO_LOG_CO2": "false",
    "COMET_AUTO_LOG_OUTPUT_LOGGER": "simple",
    "COMET_DISABLE_ANNOUNCEMENT": "true",
}


def offline_wandb(folder):
    places = {f"WANDB_{name}_DIR": str(folder) for name in ("CACHE", "CONFIG", "DATA")}
    # No description of the machine: collecting one may ask a cloud's metadata service.
    quiet = {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", **places, **quiet}
