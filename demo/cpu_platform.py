"""Lets verl, unedited, train on a CPU. It is loaded through VERL_USE_EXTERNAL_MODULES, with VERL_PLATFORM=cpu."""

import importlib
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


class _CpuModule:
    """`torch.cpu`, with the calls that verl expects of `torch.cuda`."""

    def __getattr__(self, name: str) -> Any:
        if name in ("empty_cache", "ipc_collect", "reset_peak_memory_stats"):
            return _do_nothing
        if name.endswith(("memory_allocated", "memory_reserved")):
            return lambda *_: 0
        return getattr(torch if name.endswith("_rng_state") else torch.cpu, name)

    def mem_get_info(self, *_: Any) -> tuple[int, int]:
        return 1, 1

    def get_device_name(self, *_: Any) -> str:
        return "CPU"


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    """verl schedules only on Ray's "GPU" and "NPU" resources, so the job declares one GPU that does not exist."""

    device_name = vendor_name = "cpu"
    device_module = _CpuModule()
    set_device = synchronize = empty_cache = set_allocator_settings = _do_nothing

    def is_available(self) -> bool:
        return True

    def is_ipc_supported(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def nvtx_range(self, msg: str) -> Any:
        return nullcontext()


if "WG_BACKEND" in os.environ and not torch.distributed.is_initialized():  # in a model worker
    # The demo's first run trains its model while verl starts, and this is the first process to need the weights.
    while (weights := os.environ.get("ROLLSCOPE_DEMO_WEIGHTS")) and not Path(weights).exists():
        time.sleep(0.1)
    # Unless a group exists, verl asks for the backend "cpu:gloo,cpu:gloo", which torch refuses.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

importlib.import_module("rollscope.demo.cpu_rollout")  # Only now, as verl's rollout code looks up the platform.
