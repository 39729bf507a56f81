"""Settings for a Ray that stays on this machine, and away from any cluster that the user has."""

import os
from pathlib import Path


def ray_environment(scratch: Path) -> dict[str, str]:
    """`scratch` must have a short path, as Ray puts Unix sockets below it."""
    # Ray asks the clouds' metadata addresses at start-up even with usage stats off, unless it finds this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "VERL_"))}
    return inherited | {
        "HOME": str(scratch),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_TMPDIR": str(scratch),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address the loopback.
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "-1",  # One id for Ray to hand out, which names no real GPU.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "offline",
    }
