import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from support.exported import invoke
from support.runs import tuples

CALL = '<tool_call>{"name": "ls", "arguments": {}}</tool_call><|im_end|>'
ANSWER = "\n<|im_start|>user\n<tool_response>\na.py\n</tool_response><|im_end|>\n<|im_start|>assistant\n"


def save_session(logs, rollout_n, chains, *, name="0"):
    """Each chain is a prompt, and then replies and observations in turn."""
    folder = logs / "step_4" / f"session-sample-0-rollout-{rollout_n}-{name}"
    folder.mkdir(parents=True)
    summaries, arrays = [{"reward_score": rollout_n}] * len(chains), {}
    for number, (prompt, *parts) in enumerate(chains):
        arrays[f"traj{number}_prompt_ids"] = prompt
        arrays[f"traj{number}_response_ids"] = [token for part in parts for token in part]
        arrays[f"traj{number}_response_mask"] = [1 - n % 2 for n, part in enumerate(parts) for _ in part]
    np.savez_compressed(folder / "trajectory.npz", **arrays)
    summary = {"session_id": folder.name, "num_trajectories": len(chains), "trajectories": summaries}
    (folder / "trajectory.json").write_text(json.dumps(summary))
    return folder


def test_chains_become_contexts_and_sequences(tmp_path):
    logs, runs = tmp_path / "swe/logs", tmp_path / "runs"
    save_session(logs, 0, [([1, 2], [3], [4, 5], [6]), ([7], [8])])
    save_session(logs, 0, [([9], [3])], name="1")  # validation, at the same position in its batch
    save_session(logs, 1, [([9], [4])])
    output = invoke("import", logs, "--into", runs).output
    assert "Imported 3 rollouts" in output
    assert "--tokenizer" in output
    assert "3 were there already" in invoke("import", logs, "--into", runs).output
    groups = (
        "SELECT run, step, list(reward ORDER BY rollout_n) FROM trajectories GROUP BY run, step, group_id ORDER BY 3"
    )
    assert tuples(runs, groups) == [("imported/swe", 4, [0]), ("imported/swe", 4, [0, 1])]
    first = "SEMI JOIN (FROM segments WHERE sequence = 1) USING (trajectory_id)"
    assert tuples(runs, f"SELECT context, new_prompt_ids, output_ids FROM turns {first} ORDER BY turn") == [
        (0, [1, 2], [3]),
        (0, [4, 5], [6]),
        (1, [7], [8]),
    ]
    assert tuples(runs, f"SELECT response_ids, response_mask FROM sequences {first} ORDER BY sequence") == [
        ([3, 4, 5, 6], [1, 0, 0, 1]),
        ([8], [1]),
    ]


@pytest.mark.slow
def test_a_tokenizer_brings_the_calls(tmp_path, model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    save_session(tmp_path / "swe", 0, [[tokenizer.encode(text).ids for text in ("Go.", CALL, ANSWER, "Done.")]])
    invoke("import", tmp_path / "swe", "--into", tmp_path / "runs", "--tokenizer", model)
    assert tuples(tmp_path / "runs", "SELECT tool, source, delivered FROM tool_calls") == [("ls", "inferred", "a.py")]


def test_arrays_that_cannot_be_read_are_reported(tmp_path):
    save_session(tmp_path / "swe", 0, [([1], [2])])
    (save_session(tmp_path / "swe", 1, [([1], [2])]) / "trajectory.npz").write_bytes(b"PK")
    result = invoke("import", tmp_path / "swe", "--into", tmp_path / "runs")
    assert result.exit_code == 1
    assert "trajectory.npz beside it cannot be read" in result.output
    assert "Imported 1 rollouts" in result.output
    assert "--tokenizer: cannot read" in invoke("import", tmp_path, "--into", tmp_path, "--tokenizer", tmp_path).output
