"""A node of a loopback Ray cluster that takes submitted jobs: python -m support.job_node PORT JOBS_PORT head|second"""

import signal
import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams

# The head's dashboard asks the clouds' metadata addresses unless it finds this file.
assert (Path.home() / "ray_bootstrap_config.yaml").exists(), "Start it with rollscope.demo.private_ray's environment."

port, jobs_port, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
head = {"gcs_server_port": port, "include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": jobs_port}
parameters = RayParams(
    node_ip_address="127.0.0.1",
    num_cpus=2,
    num_gpus=0,
    resources={name: 1},
    object_store_memory=100_000_000,
    dashboard_agent_listen_port=0,
    **(head if name == "head" else {"gcs_address": f"127.0.0.1:{port}"}),
)
node = Node(parameters, head=name == "head", shutdown_at_exit=True, spawn_reaper=False)
print("The node is up.", flush=True)
signal.pause()
