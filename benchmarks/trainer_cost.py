"""What the trainer's hooks add to a step, in CPU time: python benchmarks/trainer_cost.py

A step has verl's ten timers and 100 metrics. Two actors stand in for ranks, each 60 frames deep in a task. It starts a
Ray of its own.
"""

import os
import tempfile
import time
from pathlib import Path

from rollscope.demo.private_ray import ray_environment

STEPS, SECONDS, DEPTH = 200, 20, 60
PHASES = [
    "gen",
    "reward",
    "old_log_prob",
    "ref",
    "values",
    "update_critic",
    "update_actor",
    "update_weights",
    "testing",
]
METRICS = {f"actor/figure_{number}": number / 7 for number in range(100)}
# The reporter knows a task by the folder of its first frame.
TASK = compile("def task(depth, wait): task(depth - 1, wait) if depth else wait()", "/verl/single_controller/", "exec")


class Rank:
    def idle(self):
        """The share of a core that this process uses while its task only sleeps."""
        names, before = {}, time.process_time()
        exec(TASK, names)
        names["task"](DEPTH, lambda: time.sleep(SECONDS))
        return (time.process_time() - before) / SECONDS


def measure(run):
    from types import SimpleNamespace

    import ray
    from verl.utils.profiler import marked_timer
    from verl.utils.tracking import Tracking

    from rollscope.integrations.verl.trainer import trainer_hooks
    from rollscope.tracer import Recorder

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)

    class Trainer:
        global_steps, logger = 1, Tracking("project", "experiment", [])

        def __init__(self):
            self.actor_wg = SimpleNamespace(workers=[ray.remote(Rank).remote() for _ in range(2)])

        def step(self):
            with marked_timer("step", {}):
                for name in PHASES:
                    with marked_timer(name, {}):
                        pass
            self.logger.log(METRICS, self.global_steps)

        def costs(self):
            self.step()
            ray.get([worker.__ray_call__.remote(lambda _: time.sleep(2)) for worker in self.actor_wg.workers])
            before = time.thread_time()
            for _ in range(STEPS):
                self.step()
            per_step, before = (time.thread_time() - before) / STEPS, time.process_time()
            with marked_timer("update_actor", {}):
                rank = max(ray.get([worker.idle.remote() for worker in self.actor_wg.workers]))
            return per_step, (time.process_time() - before) / SECONDS, rank

    trainer = Trainer()
    plain = trainer.costs()
    with Recorder(run) as recorder:
        trainer_hooks.install(recorder)
        step, threads, rank = (ours - theirs for ours, theirs in zip(trainer.costs(), plain, strict=True))
    ray.shutdown()
    print(f"In the trainer's own thread: {step * 1000:.1f} ms a step")
    print(f"In its other threads:        {threads:.2%} of a core")
    print(f"In each rank:                {rank:.2%} of a core")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = ray_environment(Path(scratch))
        os.environ.clear()
        os.environ.update(environment)
        measure(Path(scratch, "run"))
