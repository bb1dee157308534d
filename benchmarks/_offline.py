"""The environment that keeps every measuring process off the network.

Aim, Ignite, Lightning, tensorboardX and Trackio, at the versions in peers.txt, report nothing when
they write to a local folder, and have no switch.
"""

OFFLINE = {
    "DO_NOT_TRACK": "true",  # MLflow does not accept "1"
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}

#: W&B's system monitor knows a cloud metadata address, so it is switched off as a whole.
WANDB_SETTINGS = {
    "disable_git": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_viewer": True,
}
