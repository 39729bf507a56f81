"""Loaded into a verl job: writes down what the actor is really updated with, and lets a critic load on a CPU."""

import json
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder

FIELDS = ["responses", "response_mask", "advantages", "old_log_probs"]


def _write(groups, columns):
    with open(os.environ["TRAINER_PROBE"], "a") as file:  # noqa: PTH123
        for index, group in enumerate(groups):
            file.write(json.dumps({"group": group} | {name: columns[name][index].tolist() for name in FIELDS}) + "\n")


def _watch(trainer_class, read):
    update_actor = trainer_class._update_actor

    def watched(self, batch, *args, **kwargs):
        _write(*read(batch))
        return update_actor(self, batch, *args, **kwargs)

    trainer_class._update_actor = watched


def _read_queue(batch):
    import transfer_queue

    data = transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=FIELDS)
    return [key.rsplit("_", 2)[0] for key in batch.keys], {name: data[name].unbind() for name in FIELDS}


def _load_critic_without_flash_attention(module):
    from transformers import AutoModelForTokenClassification

    def load(local_path, torch_dtype, model_config, **_):
        options = {"dtype": torch_dtype, "config": model_config, "attn_implementation": "sdpa"}
        return AutoModelForTokenClassification.from_pretrained(local_path, **options)

    module.load_valuehead_model = load


PATCHES = {
    "verl.trainer.ppo.v1.trainer_base": lambda module: _watch(module.PPOTrainer, _read_queue),
    "verl.trainer.ppo.ray_trainer": lambda module: _watch(
        module.RayPPOTrainer, lambda batch: (batch.non_tensor_batch["uid"], batch.batch)
    ),
    "verl.utils.model": _load_critic_without_flash_attention,
}


class _AfterImport(MetaPathFinder):
    """Importing the trainers here would add seconds to the start of every Ray actor."""

    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


for name in PATCHES.keys() & sys.modules.keys():
    PATCHES[name](sys.modules[name])
sys.meta_path.insert(0, _AfterImport())
