"""One node of a Ray cluster on loopback: python -m support.ray_node PORT head|second

`ray start` joins a cluster only with the machine's outside address.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

port, is_head = int(sys.argv[1]), sys.argv[2] == "head"
place = {"gcs_server_port": port} if is_head else {"gcs_address": f"127.0.0.1:{port}"}
parameters = RayParams(
    node_ip_address="127.0.0.1",
    num_cpus=2,
    num_gpus=0,
    object_store_memory=100_000_000,
    include_dashboard=False,
    dashboard_agent_listen_port=0,
    **place,
)
node = Node(parameters, head=is_head, shutdown_at_exit=True, spawn_reaper=False)
print("The node is up.", flush=True)
signal.pause()
