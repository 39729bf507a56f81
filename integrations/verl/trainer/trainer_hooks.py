"""Records what only the trainer knows: advantages, its own logprobs, and rewards from a colocated reward model."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

from rollscope.integrations.verl.hooks.numbering import ROLLOUT_N, numbered_rollouts, places_in_group
from rollscope.tracer import Recorder

_LEGACY, _V1_UTILS = "verl.trainer.ppo.ray_trainer", "verl.trainer.ppo.v1.utils"
_V1_TRAINERS = ("verl.trainer.ppo.v1.trainer_base", "verl.trainer.main_ppo_sync")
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
        self.order: dict[str, list[int]] = {}  # each group's rollout numbers, as the legacy trainer has shuffled them
        self._thread = ThreadPoolExecutor(1, "rollscope-updates")
        self._room = threading.Semaphore(MAX_WAITING_STEPS)

    def submit(self, trainer: Any, data: Any, keys: list[RowKey | None]) -> None:
        tensors = {name: data.batch[name] for name in _TENSORS if name in data.batch.keys()}  # noqa: SIM118 (a TensorDict)
        correction = getattr(getattr(getattr(trainer, "config", None), "algorithm", None), "rollout_correction", None)
        if getattr(correction, "bypass_mode", False):  # Then these are the rollout engine's own.
            tensors.pop("old_log_probs", None)
        if self._room.acquire(blocking=False):
            self._thread.submit(self._write, getattr(trainer, "global_steps", None), tensors, keys)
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


def install(recorder: Recorder) -> None:
    """Wrap the trainers that this process has loaded."""
    global _writer
    _writer = _StepWriter(recorder)
    for name in _V1_TRAINERS:
        _wrap(sys.modules.get(name), "compute_advantage_for_multi_trajectories", _compute_for_queue)
    if (legacy := sys.modules.get(_LEGACY)) is not None:
        original = getattr(legacy.compute_advantage, "__wrapped__", legacy.compute_advantage)
        # Other trainers and users' recipes import the function by name. V1 calls it on a part of its batch.
        for name, module in list(sys.modules.items()):
            is_legacy = name != _V1_UTILS and name not in _V1_TRAINERS
            if is_legacy and getattr(module, "__dict__", {}).get("compute_advantage") is original:
                _wrap(module, "compute_advantage", _compute_for_legacy)
        _wrap(legacy.RayPPOTrainer, "_balance_batch", _balance_batch)


def wait() -> None:
    """Return when readers can see every step so far."""
    if _writer is not None:
        _writer.wait()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if original is None or getattr(original, "rollscope_wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if _writer is None or _writer.recorder.closed:
            return original(*args, **kwargs)
        return wrapper(_writer, _owner_of(sys._getframe(1)), original, *args, **kwargs)

    wrapped.rollscope_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _owner_of(frame: FrameType) -> Any:
    """verl does not tell `compute_advantage` the step, but its caller is a method of the trainer."""
    variables = frame.f_locals
    owner = variables.get("self")
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # It is a copy, which would keep this step's batch in memory throughout the next.
    return owner


def _compute_for_queue(writer: _StepWriter, trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    with writer.recorder.losses.guard("a step's advantages"):
        writer.submit(trainer, data, [_parse_key(key) for key in (args[1] if args[1:] else kwargs["batch_keys"])])
    return data


def _parse_key(key: str) -> RowKey | None:
    """None for the rows with which verl fills a batch up, whose group is "pad" and a UUID."""
    group_id, rollout_n, sequence = key.rsplit("_", 2)
    is_padding = group_id.startswith("pad") and len(group_id) == len("pad") + 32
    return None if is_padding else RowKey(group_id, int(rollout_n), int(sequence))


def _compute_for_legacy(writer: _StepWriter, trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    with writer.recorder.losses.guard("a step's advantages"):
        groups, order, writer.order = list(map(str, data.non_tensor_batch["uid"])), writer.order, {}
        keys: list[RowKey | None] = [
            RowKey(group, order[group][place] if group in order else place, 0)
            for group, place in zip(groups, places_in_group(groups), strict=True)
        ]
        writer.submit(trainer, data, keys)
    return data


def _balance_batch(
    writer: _StepWriter, _: Any, original: Any, trainer: Any, batch: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A legacy row says only which group it is in. Its place in the group is its number, until this shuffles them."""
    if "uid" not in getattr(batch, "non_tensor_batch", ()):
        return original(trainer, batch, *args, **kwargs)
    with numbered_rollouts(batch):
        outcome = original(trainer, batch, *args, **kwargs)
        columns, writer.order = batch.non_tensor_batch, {}
        for group, number in zip(columns["uid"], columns.get(ROLLOUT_N, ()), strict=False):
            writer.order.setdefault(str(group), []).append(int(number))
    return outcome


def _numbers(tensor: Any) -> Any:
    return tensor.detach().float().cpu().numpy()
