import json

import pytest

from rollscope.tracer import Recorder
from support.episodes import TOKENIZER, Episode
from support.exported import invoke
from support.layouts import LAYOUTS, record_script, script

CALL = '<tool_call>{"name": "search", "arguments": {"q": "Peru"}}</tool_call>'


@pytest.fixture
def right(run):
    with Recorder(run, tokenizer=TOKENIZER) as recorder:
        Episode(recorder, step=1).say("No idea.").end(0.0)
        right = Episode(recorder, step=1).call("search", {"q": "Peru"}, "Lima", thought="<think>Hm.</think>")
        right.say("It is Lima.").end(1.0)
    return right.id


def export(run, file, *options):
    assert invoke("export", "chat", run, "--output", file, *options).exit_code == 0
    return [json.loads(line) for line in file.read_text().splitlines()] if file.suffix == ".jsonl" else None


def test_messages_in_the_openai_form(run, right, tmp_path):
    (row,) = export(run, tmp_path / "chat.jsonl", "--where", "reward > 0")
    call = row["messages"][2]["tool_call_id"]
    request = {"id": call, "type": "function", "function": {"name": "search", "arguments": '{"q":"Peru"}'}}
    assert row["messages"] == [
        {"role": "user", "content": "What is the capital of Peru?"},
        {"role": "assistant", "content": "<think>Hm.</think>", "tool_calls": [request]},
        {"role": "tool", "content": "Lima", "tool_call_id": call},
        {"role": "assistant", "content": "It is Lima."},
    ]
    assert (row["trajectory_id"], row["reward"]) == (right, 1)


def test_results_keep_their_calls_and_lose_the_templates_quotes(run, tmp_path):
    layout = LAYOUTS["llama"]
    with Recorder(run, tokenizer=layout.tokenizer) as recorder:
        record_script(recorder, layout.tokenizer, script(layout, [['a "b"\n', "<|eot_id|>"]]))
    ((_, _, reply, *results, _),) = (row["messages"] for row in export(run, tmp_path / "chat.jsonl"))
    calls = [call["id"] for call in reply["tool_calls"]]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (calls[0], 'a "b"\n'),
        (calls[1], "<|eot_id|>"),
    ]


@pytest.mark.parametrize(
    ("options", "fault"), [(["--label", "good"], "matches the filters"), (["--where", "rewrd"], "rewrd")]
)
def test_a_failed_export_leaves_nothing(run, right, tmp_path, options, fault):
    (folder := tmp_path / "out").mkdir()
    result = invoke("export", "chat", run, "--output", folder / "chat.jsonl", *options)
    assert (result.exit_code, fault in result.output, list(folder.iterdir())) == (2, True, [])


def test_it_loads_in_datasets_and_in_verls_sft_dataset(run, right, tmp_path, model):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

    lines = export(run, tmp_path / "chat.jsonl")
    loaded = Dataset.from_json(str(tmp_path / "chat.jsonl"), cache_dir=str(tmp_path / "cache"))
    assert loaded[1]["messages"][1]["tool_calls"] == lines[1]["messages"][1]["tool_calls"]

    tokenizer, trained = AutoTokenizer.from_pretrained(model), {}
    for name, options in {"structured": [], "text": ["--calls-as-text"]}.items():
        export(run, file := tmp_path / f"{name}.parquet", *options)
        assert len(Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))) == 2
        sample = MultiTurnSFTDataset(str(file), tokenizer, {"pad_mode": "no_padding"})[1]
        trained[name] = tokenizer.decode(sample["input_ids"][sample["loss_mask"] == 1])
    assert trained["text"] == f"<think>Hm.</think>{CALL}<|im_end|>\nIt is Lima.<|im_end|>\n"
    assert trained["structured"].count('<tool_call>{"name": "search"') == 1
