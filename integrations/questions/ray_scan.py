"""Runs a scan's batches as Ray tasks. Workers read the run, and only the scan's own process writes to it."""

import functools
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import ray

from rollscope.maintenance.check_files import AnyCheck, CheckFile
from rollscope.maintenance.check_running import Batch, Outcome, run_batch
from rollscope.queries import RunError, Store

TASKS_PER_CPU = 2
WORKER_MEMORY = "2GB"


def connect_to_cluster() -> None:
    """To the one in RAY_ADDRESS, or else the one on this machine. It starts none by itself."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        ray.init(address, ignore_reinit_error=True, logging_level="ERROR")
    except (ConnectionError, ValueError):
        raise RunError(f"No Ray cluster answers at {address!r}. Set RAY_ADDRESS, or scan without --ray.") from None


def run_on_ray(directory: Path, file: CheckFile, batches: list[Batch]) -> Iterator[Outcome]:
    task, waiting = ray.remote(_run), iter(batches)
    room = TASKS_PER_CPU * max(int(ray.cluster_resources().get("CPU", 1)), 1)
    running: dict[ray.ObjectRef, Batch] = {}
    while True:
        running |= {
            task.remote(directory.absolute(), file, each): each for each in islice(waiting, room - len(running))
        }
        if not running:
            return
        (done,), _ = ray.wait(list(running))
        batch = running.pop(done)
        try:
            yield from ray.get(done)
        except ray.exceptions.WorkerCrashedError:
            error = "The Ray worker died on its batch, also when it was tried again."
            yield from (Outcome(batch.run, name, each, [], error) for name, own in batch.checks.items() for each in own)
        except ray.exceptions.RayError as error:
            fix = "Every node needs rollscope, the checks' imports, and the run under the same path."
            raise RunError(
                f"A Ray worker could not scan: {str(getattr(error, 'cause', error)).rstrip('.')}. {fix}"
            ) from None


def _run(directory: Path, file: CheckFile, batch: Batch) -> list[Outcome]:
    store, checks = _open(directory, file)
    store.refresh()
    outcomes = list(run_batch(store, file, checks, batch))
    # A shared file system may show this node a rollout later than it showed the scan.
    missing = batch.checks.keys() - {outcome.trajectory_id for outcome in outcomes}
    error = "The Ray worker cannot see this rollout yet."
    return outcomes + [Outcome(batch.run, name, each, [], error) for name in missing for each in batch.checks[name]]


@functools.lru_cache(maxsize=1)
def _open(directory: Path, file: CheckFile) -> tuple[Store, dict[str, AnyCheck]]:
    return Store(directory, memory_limit=WORKER_MEMORY).attempt("all"), {each.name: each for each in file.load()}
