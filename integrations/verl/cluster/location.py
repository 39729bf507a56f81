"""Keeps a job's run on the node that launched it, wherever Ray puts the trainer and the workers."""

import asyncio
import shlex
import socket
from collections.abc import Iterable
from pathlib import Path

import ray
from omegaconf import DictConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollscope.integrations.verl import options
from rollscope.integrations.verl.cluster.sidecars import sidecars_of
from rollscope.integrations.verl.cluster.spools import start_shipping
from rollscope.tracer import Recorder
from rollscope.tracer.losses import logger

SEARCH_SECONDS = 300.0  # A node may first have to set up the job's runtime environment.


def announce(run: Path, host: str | None = None) -> None:
    where, command = f"{host or socket.gethostname()}:{run}", shlex.join(["rollscope", "ui", str(run)])
    print(f"rollscope: recording to {where}\nrollscope: to open the run, on that host: {command}", flush=True)


async def collect_records(config: DictConfig, trainer: Recorder, spools: Iterable[tuple[str, str] | None]) -> None:
    """Has every spool shipped to the run, and says where that is. `spools` are the workers' nodes and directories."""
    run, here = options.run_path(config), ray.get_runtime_context().get_node_id()
    shipped, node, host, sidecars = set(filter(None, spools)), here, None, []
    if trainer.directory != run:
        shipped.add((here, str(trainer.directory)))
        sidecars = sidecars_of(config, trainer.writer, run)
        if found := await _node_that_sees(run / config[options.WITNESS_KEY]):
            node, host = found
        else:
            logger.warning("rollscope: no Ray node can write to the launcher's %s, so the run is kept elsewhere.", run)
            options.open_run(run)
    if shipped:
        await start_shipping(shipped, run, trainer.writer, node, sidecars, is_trainer_spooled=trainer.directory != run)
    announce(run, host)


async def _node_that_sees(witness: Path) -> tuple[str, str] | None:
    """Its id and its host name."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    can_write = ray.remote(num_cpus=0)(options.can_write)

    async def ask(node: dict[str, str]) -> tuple[str, str] | None:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        try:
            answer = await asyncio.wait_for(
                can_write.options(scheduling_strategy=there).remote(witness), SEARCH_SECONDS
            )
        except (ray.exceptions.RayError, TimeoutError):
            return None
        return (node["NodeID"], node["NodeManagerHostname"]) if answer else None

    for answer in asyncio.as_completed([ask(node) for node in nodes]):
        if found := await answer:
            return found
    return None
