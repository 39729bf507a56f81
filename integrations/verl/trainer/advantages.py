"""Records what only the trainer knows: advantages, its own logprobs, and rewards from a colocated reward model."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rollscope.integrations.verl.hooks.numbering import places_in_group
from rollscope.integrations.verl.trainer.session import Session, step_of, trainer_in, wrap
from rollscope.tracer import Recorder

LEGACY, _V1_UTILS = "verl.trainer.ppo.ray_trainer", "verl.trainer.ppo.v1.utils"
V1_TRAINERS = ("verl.trainer.ppo.v1.trainer_base", "verl.trainer.main_ppo_sync")
_TENSORS = ("response_mask", "advantages", "old_log_probs", "rollout_log_probs", "token_level_scores")

MAX_WAITING_STEPS = 2
# A whole step can be more than the recorder's backlog holds, so the thread lets it drain this often.
TOKENS_BETWEEN_FLUSHES = 2_000_000


class RowKey(NamedTuple):
    group_id: str
    rollout_n: int
    sequence: int


class _StepWriter:
    """Copies a step's tensors in a thread, while the trainer waits for its GPUs."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._thread = ThreadPoolExecutor(1, "rollscope-updates")
        self._room = threading.Semaphore(MAX_WAITING_STEPS)

    def submit(self, trainer: Any, step: int | None, data: Any, keys: list[RowKey | None]) -> None:
        tensors = {name: data.batch[name] for name in _TENSORS if name in data.batch.keys()}  # noqa: SIM118 (a TensorDict)
        correction = getattr(getattr(getattr(trainer, "config", None), "algorithm", None), "rollout_correction", None)
        if getattr(correction, "bypass_mode", False):  # Then these are the rollout engine's own.
            tensors.pop("old_log_probs", None)
        if self._room.acquire(blocking=False):
            self._thread.submit(self._write, step, tensors, keys)
        else:
            self.recorder.losses.add("a step's advantages were skipped, as earlier ones were still being written")

    def wait(self) -> None:
        self._thread.submit(self.recorder.flush).result()

    def _write(self, step: int | None, tensors: dict[str, Any], keys: list[RowKey | None]) -> None:
        try:
            with self.recorder.losses.guard("a step's advantages"):
                rows_between_flushes = max(1, TOKENS_BETWEEN_FLUSHES // tensors["response_mask"].shape[1])
                for index, key in enumerate(keys):
                    if key is not None:
                        self._write_row(step, key, {name: _numbers(rows[index]) for name, rows in tensors.items()})
                    if (index + 1) % rows_between_flushes == 0:
                        self.recorder.flush(timeout=5)
        finally:
            self._room.release()

    def _write_row(self, step: int | None, key: RowKey, row: dict[str, Any]) -> None:
        self.recorder.update(
            step=step,
            **key._asdict(),
            response_mask=row["response_mask"],
            advantages=row["advantages"],
            logprobs=row.get("old_log_probs"),
            rollout_logprobs=row.get("rollout_log_probs"),
            reward=row["token_level_scores"].sum() if "token_level_scores" in row else None,
        )


_writer: _StepWriter | None = None


def install(session: Session) -> None:
    global _writer
    _writer = _StepWriter(session.recorder)
    for name in sys.modules.keys() & V1_TRAINERS:
        if not wrap(sys.modules[name], "compute_advantage_for_multi_trajectories", _compute_for_queue):
            session.cannot_record("advantages", f"{name}.compute_advantage_for_multi_trajectories is gone")
    if (legacy := sys.modules.get(LEGACY)) is None:
        return
    if not hasattr(legacy, "compute_advantage"):
        session.cannot_record("advantages", f"{LEGACY}.compute_advantage is gone")
        return
    if not wrap(getattr(legacy, "DataProto", None), "reorder", _reorder):
        # Without it, a shuffled batch would give each advantage to another rollout of its group.
        session.cannot_record("advantages", "DataProto.reorder is gone")
        return
    original = getattr(legacy.compute_advantage, "__wrapped__", legacy.compute_advantage)
    # Other trainers and users' recipes import the function by name. V1 calls it on a part of its batch.
    for name, module in list(sys.modules.items()):
        is_legacy = name != _V1_UTILS and name not in V1_TRAINERS
        if is_legacy and getattr(module, "__dict__", {}).get("compute_advantage") is original:
            wrap(module, "compute_advantage", _compute_for_legacy)


def wait() -> None:
    if _writer is not None:
        _writer.wait()


def _submit(session: Session, data: Any, keys: list[RowKey | None]) -> None:
    """To be called by a hook. Above it are that hook's wrapper and verl's caller."""
    assert _writer is not None
    session.batches_with_advantages += 1
    trainer = trainer_in(sys._getframe(3))
    _writer.submit(trainer, session.step if trainer is None else step_of(trainer), data, keys)


def _compute_for_queue(session: Session, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    with session.guard("a step's advantages"):
        _submit(session, data, [_parse_key(key) for key in (args[1] if args[1:] else kwargs["batch_keys"])])
    return data


def _parse_key(key: str) -> RowKey | None:
    """None for the rows with which verl fills a batch up, whose group is "pad" and a UUID."""
    group_id, rollout_n, sequence = key.rsplit("_", 2)
    is_padding = group_id.startswith("pad") and len(group_id) == len("pad") + 32
    return None if is_padding else RowKey(group_id, int(rollout_n), int(sequence))


def _compute_for_legacy(session: Session, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    with session.guard("a step's advantages"):
        keys, session.shuffled = _legacy_keys(session, data), {}
        _submit(session, data, [*keys])
    return data


def _legacy_keys(session: Session, batch: Any) -> list[RowKey]:
    """A legacy row says only which group it is in. Its place in the group is its number, until a shuffle."""
    groups, order = list(map(str, batch.non_tensor_batch["uid"])), session.shuffled
    return [
        RowKey(group, order[group][place] if group in order else place, 0)
        for group, place in zip(groups, places_in_group(groups), strict=True)
    ]


def _reorder(session: Session, original: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The trainer's `_balance_batch` cannot be hooked instead: recipes override it, and a Ray actor has a copy."""
    with session.guard("a step's advantages"):
        if "uid" in batch.non_tensor_batch:
            keys, session.shuffled = _legacy_keys(session, batch), {}
            for index in (args[0] if args else kwargs["indices"]).tolist():
                session.shuffled.setdefault(keys[index].group_id, []).append(keys[index].rollout_n)
    return original(batch, *args, **kwargs)


def _numbers(tensor: Any) -> Any:
    return tensor.detach().float().cpu().numpy()
