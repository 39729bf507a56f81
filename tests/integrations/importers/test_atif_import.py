import json

import pytest

from support.exported import invoke
from support.runs import one, tuples


def trajectory(*steps, name="coder", **more):
    numbered = [{"step_id": number, "message": ""} | step for number, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.8", "agent": {"name": name, "version": "1"}, "steps": numbered, **more}


def user(text, **more):
    return {"source": "user", "message": text, **more}


def agent(text, *calls, results=(), **more):
    step = {"source": "agent", "message": text, "observation": {"results": list(results)}, **more}
    return step | {
        "tool_calls": [{"tool_call_id": call, "function_name": call, "arguments": {"n": 1}} for call in calls]
    }


def save(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value, indent=2))
    return file


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def test_steps_become_turns_and_calls(tmp_path, runs):
    results = [
        {"source_call_id": "test", "content": "2 failed", "extra": {"tool_result_is_error": True}},
        {"content": [{"type": "text", "text": "a.py"}, {"type": "image", "source": {"path": "shot.png"}}]},
    ]
    first = {"prompt_token_ids": [1, 2], "completion_token_ids": [3], "logprobs": [-0.5]}
    steps = [
        user("Fix it. Authorization: Bearer hunter2-0123", timestamp="2026-01-01T00:00:00Z"),
        agent("Looking.", "ls", "test", results=results, metrics=first, reasoning_content="Hm."),
        agent("Fixed.", metrics={"prompt_token_ids": [1, 2, 3, 4], "completion_token_ids": [5]}),
    ]
    file = save(tmp_path / "fix.json", trajectory(*steps))
    assert invoke("import", file, "--into", runs).exit_code == 0
    assert "Imported 0 rollouts (0 spans)" in invoke("import", file, "--into", runs).output
    assert tuples(runs, "SELECT output_text, shared_tokens, output_ids, logprobs FROM turns ORDER BY turn") == [
        ("Looking.", 0, [3], [-0.5]),
        ("Fixed.", 3, [5], None),
    ]
    assert tuples(runs, "SELECT prompt_ids FROM prompts ORDER BY turn") == [([1, 2],), ([1, 2, 3, 4],)]
    assert tuples(runs, "SELECT tool, arguments, status, delivered FROM tool_calls ORDER BY position") == [
        ("ls", '{"n": 1}', "ok", "a.py\n[image: shot.png]"),
        ("test", '{"n": 1}', "error", "2 failed"),
    ]
    assert "hunter2" not in repr(tuples(runs, "FROM turns"))


def test_sub_agents_and_continuations_belong_to_their_rollout(tmp_path, runs):
    def delegated(call, **reference):
        return {"source_call_id": call, "content": "done", "subagent_trajectory_ref": [reference]}

    results = [delegated("ask", trajectory_id="inner"), delegated("send", trajectory_path="/logs/agent/a.json")]
    lead = trajectory(
        user("Go."),
        agent("lead", "ask", "send", results=results),
        subagent_trajectories=[trajectory(user("Help."), agent("embedded"), trajectory_id="inner")],
        continued_trajectory_ref="b.json",
    )
    save(tmp_path / "exp/lead.json", lead)
    save(tmp_path / "exp/a.json", trajectory(user("Help."), agent("in a file")))
    copied = [user("Go.", is_copied_context=True), agent("summary", is_copied_context=True)]
    save(tmp_path / "exp/b.json", trajectory(*copied, agent("goes on"), continued_trajectory_ref="b.json"))
    assert "Imported 1 rollouts" in invoke("import", tmp_path / "exp", "--into", runs).output
    assert tuples(runs, "SELECT output_text, context, parent_turn FROM turns ORDER BY turn") == [
        ("lead", 0, None),
        ("embedded", 1, None),
        ("in a file", 2, None),
        ("goes on", 0, 0),
    ]
    assert tuples(runs, "SELECT turn, kind FROM compressions") == [(3, "continuation")]


def test_a_reference_never_leads_out_of_its_folder(tmp_path, runs):
    save(tmp_path / "other.json", trajectory(agent("elsewhere")))
    file = save(tmp_path / "exp/t.json", trajectory(agent("here"), continued_trajectory_ref="../other.json"))
    assert "names '../other.json', which is left out" in invoke("import", file, "--into", runs).output
    assert tuples(runs, "SELECT output_text FROM turns") == [("here",)]


def test_a_harbor_job_gives_rewards_groups_and_failures(tmp_path, runs):
    job = tmp_path / "nightly"
    thrown = {"exception_type": "AgentTimeoutError", "exception_message": "60 s"}
    outcomes = {"a": {"verifier_result": {"rewards": {"reward": 1, "style": 0}}}, "b": {"exception_info": thrown}}
    save(job / "config.json", {"n_attempts": 3})
    for name in "abc":
        save(job / name / "agent/trajectory.json", trajectory(user("Go."), agent("Done.")))
        save(job / name / "agent/sessions/log.json", {"type": "summary"})
        (job / name / "trial.log").touch()
        if name in outcomes:
            save(job / name / "result.json", {"task_name": "sort"} | outcomes[name])
    result = invoke("import", job, "--into", runs)
    assert result.stderr.startswith("1 trials have no result.json yet")
    assert len(result.stderr.splitlines()) == 1
    assert tuples(runs, "SELECT run, group_id, rollout_n, reward, error FROM trajectories ORDER BY rollout_n") == [
        ("imported/nightly", "sort", 0, 1, None),
        ("imported/nightly", "sort", 1, None, "AgentTimeoutError: 60 s"),
    ]
    save(job / "c/result.json", {"task_name": "sort", "verifier_result": {"rewards": {"pass": 0.5}}})
    assert "Imported 1 rollouts" in invoke("import", job, "--into", runs).output
    assert one(runs, "FROM trajectories WHERE rollout_n = 2")["reward"] == 0.5


def test_an_invalid_trajectory_is_reported_by_its_key(tmp_path, runs):
    result = invoke("import", save(tmp_path / "t.json", trajectory({"source": "robot"})), "--into", runs)
    assert (result.exit_code, runs.exists()) == (2, False)
    assert "t.json, line 1" in result.output
    assert "$.steps[0].source" in result.output


def test_a_file_that_was_typed_by_hand_is_read(tmp_path, runs):
    (file := tmp_path / "t.json").write_text(
        '{"agent": {"name": "coder"},\n "steps": [{"source": "agent", "metrics": {"completion_tokens": 5.0}}]}\n'
    )
    assert invoke("import", file, "--into", runs).exit_code == 0
    assert tuples(runs, "SELECT output_tokens FROM turns") == [(5,)]
