"""Loaded into a verl job before the CPU platform: joins two ranks over gloo, and hangs one of them in a checkpoint.

Rank 1 waits until the file that RANK_CUE names says what to do next: "gil" to hold the GIL, "crash" to raise.
"""

import ctypes
import os
import time
from pathlib import Path

import torch.distributed
import wrapt


def cue():
    return Path(os.environ["RANK_CUE"]).read_text()


def save_shard():
    while not cue():
        time.sleep(0.5)  # waits for its disk
    while cue() == "gil":
        ctypes.PyDLL(None).sleep(20)  # holds the GIL
    raise OSError("the disk has gone")


def save_checkpoint(*_, **__):
    if torch.distributed.get_rank() == 1:
        save_shard()
    torch.distributed.barrier()


if "WG_BACKEND" in os.environ:  # in a model worker
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = torch.distributed.FileStore(os.environ["RANK_CUE"] + ".store", size)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    wrapt.register_post_import_hook(
        lambda module: setattr(module.FSDPCheckpointManager, "save_checkpoint", save_checkpoint),
        "verl.utils.checkpoint.fsdp_checkpoint_manager",
    )
