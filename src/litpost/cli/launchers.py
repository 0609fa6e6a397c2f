"""The ranks that `srun` or `torchrun` has started."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from litpost.errors import require


def device_count(devices: Any) -> int | None:
    """None where the config leaves it to the machine."""
    return len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else None


def fit_to_launcher(devices: Any, nodes: int) -> dict[str, int]:
    """The trainer's `devices` and `num_nodes`, where the config leaves them as they are by default.

    Otherwise each rank could take itself for the whole run.
    """
    variables = os.environ
    if TorchElasticEnvironment.detect():
        launcher, ranks, per_node = (
            "torchrun",
            int(variables["WORLD_SIZE"]),
            int(variables["LOCAL_WORLD_SIZE"]),
        )
    elif SLURMEnvironment.detect():
        launcher, ranks = "Slurm", int(variables["SLURM_NTASKS"])
        require(
            ranks == 1 or "SLURM_STEP_ID" in variables,
            f"This job has {ranks} tasks, and only srun starts them: write `srun litpost ...`.",
        )
        require(
            ranks == 1 or "SLURM_NTASKS_PER_NODE" in variables,
            "Ask Slurm for tasks with --nodes and --ntasks-per-node, not with --ntasks.",
        )
        per_node = int(variables.get("SLURM_NTASKS_PER_NODE", 1))
    else:
        return {}
    count = device_count(devices) or per_node
    require(
        count == per_node and nodes in (1, ranks // per_node),
        f"{launcher} started {per_node} ranks on each of {ranks // per_node} nodes, but the config has "
        f"devices: {devices} and num_nodes: {nodes}. Leave both out, or make them agree.",
    )
    return {"num_nodes": ranks // per_node} | ({"devices": per_node} if devices == "auto" else {})
