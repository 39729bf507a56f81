"""Records a run of any size through the real tracer: python benchmarks/scale_data.py DIR --turns 1000000

Eight writer processes share steps of 39 GRPO groups of 8 rollouts, so a million turns are 400 steps. A rollout has a
1,000-token prompt and 8 turns. A turn generates about 200 tokens with logprobs, and gets a tool result of about 2 KB
and 500 tokens. The text is Python's standard library, under a tokenizer that is trained on it. Nothing waits, so
durations are made up: each writer's clock is moved on by what the model and the tools would have taken.
"""

import argparse
import json
import math
import multiprocessing
import random
import sysconfig
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import opentelemetry.sdk.trace
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rollscope.tracer import Recorder

WRITERS, GROUPS_PER_STEP, GROUP_SIZE, TURNS = 8, 39, 8, 8
VALIDATION_EVERY, VALIDATION_ROLLOUTS = 20, 40
PROMPT_TOKENS, REPLY_TOKENS, RESULT_TOKENS = 1000, 200, 500
VOCABULARY, STEP_SECONDS = 32_000, 240
TOOL_SECONDS = {"search": 0.4, "read_file": 0.05, "run_tests": 3.0}
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "logprobs": True}


class Corpus:
    def __init__(self):
        sources = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("**/*.py"))
        texts, size = [], 0
        for path in random.Random(0).sample(sources, len(sources)):
            if size < 12e6 and "site-packages" not in path.parts:
                texts.append(path.read_text("ascii", "ignore")[:100_000])
                size += len(texts[-1])
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|im_start|>", "<|im_end|>"]
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY, initial_alphabet=alphabet, special_tokens=special, show_progress=False
        )
        self.tokenizer.train_from_iterator(texts, trainer)
        self.ids = np.concatenate([np.array(self.encode(text), np.int32) for text in texts])
        self.text = "".join(texts)
        lengths = np.array([len(self.tokenizer.decode([token], False)) for token in range(VOCABULARY)], np.int32)
        self.offsets = np.concatenate([[0], np.cumsum(lengths[self.ids])])
        self.end = self.encode("<|im_end|>")
        self.before_prompt = self.encode("<|im_start|>user\n")
        self.before_reply = self.encode("<|im_end|>\n<|im_start|>assistant\n")
        self.before_result = self.encode("\n<|im_start|>tool\n")

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def passage(self, rng, tokens):
        start = rng.randrange(len(self.ids) - tokens)
        return self.ids[start : start + tokens].tolist(), self.text[self.offsets[start] : self.offsets[start + tokens]]


class Clock:
    """Stands in for the OpenTelemetry SDK's clock in a writer process."""

    def __init__(self):
        self.now = 0.0
        opentelemetry.sdk.trace.time_ns = lambda: int(self.now * 1e9)


@dataclass(frozen=True)
class Job:
    step: int
    validate: bool
    group_id: str
    sample_index: int
    rollout_n: int
    skill: float  # the chance of a right answer


class Writer:
    def __init__(self, recorder, corpus, seed):
        self.recorder, self.corpus, self.clock = recorder, corpus, Clock()
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.calls = {tool: [self._call(tool, f"{tool}_{number}.py") for number in range(200)] for tool in TOOL_SECONDS}

    def record(self, jobs, start):
        """Interleaves the rollouts as an event loop would, and returns what goes to the trainer."""
        self.recorder.expect(len(jobs), step=jobs[0].step, validate=jobs[0].validate)
        self.trained = []
        due = {self._rollout(job): start for job in jobs}
        while due:
            rollout = min(due, key=due.get)
            self.clock.now = due.pop(rollout)
            if (seconds := next(rollout, None)) is not None:
                due[rollout] = self.clock.now + seconds
        assert self.recorder.flush(timeout=600)  # Real rollouts leave the writer process this time.
        return self.trained

    def _rollout(self, job):
        corpus, rng = self.corpus, self.rng
        identity = {key: getattr(job, key) for key in ("step", "validate", "group_id", "sample_index", "rollout_n")}
        trajectory = self.recorder.trajectory("tool_agent", dataset={"data_source": "stdlib"}, **identity)
        question = corpus.passage(random.Random(job.sample_index), PROMPT_TOKENS)[0]
        prompt = corpus.before_prompt + question + corpus.before_reply
        segments, response, mask, logprobs = [], [], [], []
        compresses_at = rng.randrange(3, TURNS) if rng.random() < 0.03 else None
        for number in range(TURNS):
            if number == compresses_at:
                segments.append((prompt, response, mask, logprobs))
                before, prompt = len(prompt) + len(response), prompt[:PROMPT_TOKENS] + response[-900:]
                with trajectory.compression("sliding_window") as compression:
                    compression.compressed(tokens_before=before, tokens_after=len(prompt))
                response, mask, logprobs = [], [], []

            tool = rng.choice(list(TOOL_SECONDS))
            arguments, call_ids = rng.choice(self.calls[tool])
            is_last = number == TURNS - 1
            turn = trajectory.turn(prompt + response, SAMPLING)
            reply = corpus.passage(rng, round(REPLY_TOKENS * rng.uniform(0.4, 1.4)))[0]
            reply += ([] if is_last else call_ids) + corpus.end
            yield len(reply) / rng.uniform(40, 60)
            if rng.random() < 0.0002:
                for operation in (turn, trajectory):
                    operation.fail("The model server closed the connection")
                    operation.end()
                return
            sampled = (-self.numbers.gamma(0.3, 2, len(reply))).astype(np.float32).tolist()
            turn.generated(reply, sampled, stop_reason="completed")
            turn.end()
            response, mask, logprobs = response + reply, mask + [1] * len(reply), logprobs + sampled
            if not is_last:
                added = corpus.before_result + (yield from self._use(trajectory, tool, arguments)) + corpus.before_reply
                response, mask, logprobs = response + added, mask + [0] * len(added), logprobs + [0.0] * len(added)

        segments.append((prompt, response, mask, logprobs))
        for segment in segments:
            trajectory.sequence(*segment)
        scoring, reward = trajectory.reward(), float(rng.random() < job.skill)
        yield rng.expovariate(20)
        scoring.scored(reward)
        scoring.end()
        trajectory.end_reason = "answered"
        trajectory.end()
        self.trained.append((job, reward, [(np.int8(mask), np.float32(logprobs)) for _, _, mask, logprobs in segments]))

    def _use(self, trajectory, tool, arguments):
        rng = self.rng
        call = trajectory.tool_call(tool, arguments)
        yield TOOL_SECONDS[tool] * rng.lognormvariate(0, 0.6)
        if rng.random() < 0.004:
            status, text = rng.choice([("error", "HTTP 429: Too Many Requests"), ("timeout", "No answer after 30 s")])
            call.fail(text, status)
            ids = self.corpus.encode(text)
        else:
            ids, text = self.corpus.passage(rng, round(RESULT_TOKENS * rng.uniform(0.5, 1.5)))
            figures = {
                "search": {"hits": rng.randrange(20), "top_score": round(rng.betavariate(5, 2), 3)},
                "read_file": {"bytes": len(text)},
                "run_tests": {"passed": rng.randrange(40), "failed": rng.randrange(4)},
            }
            call.returned(text, reward=0.0, metadata={"status": "success", **figures[tool]})
        call.will_show(text)
        call.end()
        return ids

    def _call(self, tool, path):
        arguments = json.dumps({"path": path})
        return arguments, self.corpus.encode(f'\n<tool_call>{{"name": "{tool}", "arguments": {arguments}}}</tool_call>')


def write(run, corpus, trainer, seed, pipe):
    with Recorder(run, tokenizer=corpus.tokenizer, model="policy", trainer=trainer, stuck_after=1e9) as recorder:
        writer = Writer(recorder, corpus, seed)
        while order := pipe.recv():
            pipe.send(writer.record(*order))


def batches(step, steps, rng):
    def jobs(groups, size, validate):
        skill = 0.15 + 0.7 * (1 - math.exp(-3 * step / steps))
        for index in range(groups):
            group, sample = (
                str(uuid.UUID(int=rng.getrandbits(128), version=4)),
                index if validate else rng.randrange(10**5),
            )
            ease = min(max(rng.gauss(skill, 0.15), 0), 1)
            yield from (Job(step, validate, group, sample, number, ease) for number in range(size))

    yield list(jobs(GROUPS_PER_STEP, GROUP_SIZE, False))
    if step % VALIDATION_EVERY == 0 or step == steps:
        yield list(jobs(VALIDATION_ROLLOUTS, 1, True))


def train(recorder, trained, numbers):
    """GRPO's advantages, and logprobs a little off the rollout engine's."""
    rewards = defaultdict(list)
    for job, reward, _ in trained:
        rewards[job.group_id].append(reward)
    for job, reward, segments in trained:
        advantage = (reward - np.mean(rewards[job.group_id])) / (np.std(rewards[job.group_id]) + 1e-6)
        for sequence, (mask, logprobs) in enumerate(segments):
            recorder.update(
                step=job.step,
                group_id=job.group_id,
                rollout_n=job.rollout_n,
                sequence=sequence,
                response_mask=mask,
                advantages=advantage,
                logprobs=logprobs * numbers.normal(1, 0.02, len(logprobs)),
                rollout_logprobs=logprobs,
                reward=reward,
            )
    assert recorder.flush(timeout=600)


def sample_writers(run):
    """The largest memory and count of open files among the workers, and among their writer processes."""
    statuses = [json.loads(path.read_bytes()) for path in run.glob("writers/*.json")]
    sample = {}
    for role, key in {"worker": "pid", "writer": "scribe_pid"}.items():
        processes = [psutil.Process(status[key]) for status in statuses if status["trainer"] and not status["exited"]]
        sample[f"{role}_mb"] = max(process.memory_info().rss for process in processes) >> 20
        sample[f"{role}_files"] = max(process.num_fds() for process in processes)
    return sample


def generate(directory, turns):
    """Records the run under `directory`, and writes the samples of each step to `directory`/writers.json."""
    run, steps = directory / "scale" / "grpo", max(1, round(turns / (GROUPS_PER_STEP * GROUP_SIZE * TURNS)))
    corpus, rng, numbers, samples = Corpus(), random.Random(1), np.random.default_rng(1), []
    context = multiprocessing.get_context("spawn")
    with Recorder(run, config={"algorithm": {"adv_estimator": "grpo"}, "rollout": {"n": GROUP_SIZE}}) as trainer:
        pipes, their_ends = zip(*(context.Pipe() for _ in range(WRITERS)), strict=True)
        workers = [
            context.Process(target=write, args=(run, corpus, trainer.writer, seed, pipe), daemon=True)
            for seed, pipe in enumerate(their_ends)
        ]
        for worker in workers:
            worker.start()
        for pipe in their_ends:
            pipe.close()
        began = time.time() - steps * STEP_SECONDS
        for step in range(1, steps + 1):
            for index, jobs in enumerate(batches(step, steps, rng)):
                share, start = len(jobs) // WRITERS, began + (step - 1 + index / 2) * STEP_SECONDS
                for number, pipe in enumerate(pipes):
                    pipe.send((jobs[number * share : (number + 1) * share], start))
                trained = [rollout for pipe in pipes for rollout in pipe.recv()]
                if not jobs[0].validate:
                    train(trainer, trained, numbers)
            samples.append({"step": step} | sample_writers(run))
            print(samples[-1], end="\r", flush=True)
        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send(None)
            worker.join()
    (directory / "writers.json").write_text(json.dumps(samples))
    print(f"\nRecorded {steps} steps in {run}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--turns", type=int, default=10_000)
    options = parser.parse_args()
    if options.directory.exists():
        parser.error(f"{options.directory} exists. Name a new folder.")
    generate(options.directory, options.turns)
