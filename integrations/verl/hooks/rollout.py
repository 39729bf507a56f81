"""One verl rollout as it is being recorded: its identity, its generate calls and its outputs."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollscope.integrations.verl.hooks.attempts import may_resume, recording_attempts
from rollscope.integrations.verl.hooks.images import count_images
from rollscope.integrations.verl.hooks.written_calls import Ledger
from rollscope.integrations.verl.options import TRAINER_KEY, Options, create_run, spool_of
from rollscope.tracer import Recorder, Trajectory

# Every turn repeats these. They are on record where they first appear: in the dataset row, or in a tool's result.
_REPEATED_MEDIA = frozenset({"image_data", "video_data", "audio_data", "mm_processor_output", "multi_modal_data"})


class Rollout:
    def __init__(self, job: "JobRecorder", trajectory: Trajectory, dataset: Mapping[str, Any]) -> None:
        self.job, self.trajectory, self.dataset = job, trajectory, dataset
        self.guard = trajectory.recorder.losses.guard
        self.ledger = Ledger(trajectory)
        self.takes_images = False
        self.environment_rewards: dict[object, float] = {}  # the total so far, for each environment in play
        self.environment_is_done = False

    def close_turn(self) -> None:
        with self.guard("the calls that never ran"):
            self.ledger.settle("The loop parsed this call and passed it to no verl tool.")
        self.ledger = Ledger(self.trajectory)

    def record_outputs(self, output: Any) -> None:
        """Record what the loop returned: one `AgentLoopOutput`, or a list of them."""
        self.close_turn()
        with self.guard("a loop's output"):
            for item in output if isinstance(output, list) else [output]:
                rest = _fields(item, but=_REPEATED_MEDIA)
                tokens = [
                    rest.pop(name) for name in ("prompt_ids", "response_ids", "response_mask", "response_logprobs")
                ]
                if images := count_images(item, self.job.tokenizer, has_processor=self.takes_images):
                    rest["images"] = images
                self.trajectory.sequence(*tokens, **rest)
                self.trajectory.note(extra_fields=item.extra_fields)
            if output and len(item.response_ids) >= self.job.response_length and not self.environment_is_done:
                self.trajectory.end_reason = "response_length"


_current: ContextVar[Rollout | None] = ContextVar("rollscope_rollout", default=None)


def current_rollout() -> Rollout | None:
    rollout = _current.get()
    return rollout if rollout is not None and not rollout.trajectory.ended else None


class JobRecorder:
    """A process's recorder, with what its rollouts need to know of the job."""

    def __init__(self, config: DictConfig, tokenizer: Any = None) -> None:
        try:
            settings: Any = OmegaConf.to_container(config, resolve=True)
        except OmegaConfBaseException:  # verl never reads some keys, so they need not resolve.
            settings = OmegaConf.to_container(config)
        settings.pop(TRAINER_KEY, None)
        self.tokenizer = tokenizer
        self.options, self.spool = Options.from_config(config), spool_of(config)
        self.response_length = int(config.actor_rollout_ref.rollout.response_length)
        self.recorder = Recorder(
            self.spool or create_run(config),
            tokenizer=tokenizer,
            config=settings,
            model=str(config.actor_rollout_ref.model.path),
            stuck_after=self.options.stuck_after,
            trainer=config.get(TRAINER_KEY),
            seals=self.spool is None,
        )

    @contextmanager
    def rollout(self, agent: str, dataset: Mapping[str, Any], **identity: Any) -> Iterator[Rollout]:
        with self.recorder.trajectory(agent, dataset=dataset, **identity) as trajectory:
            rollout = Rollout(self, trajectory, dataset)
            _current.set(rollout)
            try:
                yield rollout
            finally:
                rollout.close_turn()


def trace_client(client: Any) -> None:
    """Record `client.generate` for the rollouts of this process. It stays the same object, of the same class."""
    generate = getattr(client, "generate", None)
    if generate is not None and getattr(generate, "func", None) is not _traced_generate:
        client.generate = functools.partial(_traced_generate, generate, may_resume(client))


async def _traced_generate(generate: Callable[..., Awaitable[Any]], resumes: bool, /, *args: Any, **kwargs: Any) -> Any:
    rollout = current_rollout()
    if rollout is None:
        return await generate(*args, **kwargs)
    rollout.close_turn()
    rollout.trajectory.end_reason = None  # Whatever seemed to end it, the loop went on.

    request = dict(zip(("request_id", "prompt_ids", "sampling_params"), args, strict=False))
    request |= {key: value for key, value in kwargs.items() if key not in _REPEATED_MEDIA}
    prompt_ids, sampling_params = request.pop("prompt_ids", None), request.pop("sampling_params", None)
    with rollout.trajectory.turn(prompt_ids, sampling_params, request=request) as turn:
        if resumes:
            with recording_attempts(turn):
                output = await generate(*args, **kwargs)
        else:
            output = await generate(*args, **kwargs)
        with rollout.guard("a server's reply"):
            reply = _fields(output)
            turn.generated(reply.pop("token_ids"), reply.pop("log_probs", None), **reply)
        return output


def _fields(model: Any, but: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Every field of one of verl's pydantic models, including those that a subclass or a newer verl adds."""
    fields = vars(model) | (getattr(model, "model_extra", None) or {})
    return {key: value for key, value in fields.items() if key not in but}
