"""Images, arrays and long texts are stored once, apart from the records, and never at their cost."""

import io
import json
import random

import numpy as np
import pytest
from PIL import Image

from rollscope.queries import Store
from rollscope.queries.conversation.images import images_in
from rollscope.tracer import Recorder, raw, register_secret
from rollscope.tracer.format.layout import RunDirectory
from rollscope.tracer.writer import mirror, outbox
from rollscope.tracer.writer.segments import seal_up_to
from support.runs import one, record_rollout, rollscope, rows, tuples
from support.writers import stalled

KEY = "sk-9fQ2x7LmP0aZ4tR8"


def noise(seed, characters=300_000):
    return random.Random(seed).randbytes(characters // 2).hex()


def record_results(recorder, results, step=1):
    with recorder.trajectory("agent", step=step) as trajectory:
        for result in results:
            with trajectory.tool_call("read") as call:
                call.returned(result)
    return trajectory.id


def size_of(run):
    return sum(path.stat().st_size for path in run.rglob("*") if path.is_file())


def test_a_long_result_is_stored_once_and_is_whole_in_sql(recorder, run):
    same, other = "é" + noise(0), noise(1)
    for _ in range(8):
        record_results(recorder, [same, other, "short"])
    query = "SELECT DISTINCT position, result FROM tool_calls ORDER BY 1"
    assert tuples(run, query) == [(0, same), (1, other), (2, "short")]
    recorder.close()
    assert tuples(run, query) == [(0, same), (1, other), (2, "short")]
    assert tuples(run, "SELECT count(*) FROM stored.long_results") == [(2,)]
    assert (rows(run, "FROM losses"), len(rows(run, "FROM writers")), len(rows(run, "FROM jobs"))) == ([], 1, 1)


def test_long_results_that_differ_only_in_the_middle_are_no_loop(recorder, run):
    edge = noise(0, 50_000)
    record_results(recorder, [f"{edge}{number}{edge}" for number in range(4)])
    looping = record_results(recorder, [edge * 2] * 4)
    assert tuples(run, "SELECT trajectory_id FROM findings WHERE kind = 'looping_call'") == [(looping,)]


def test_picture_files_in_a_dataset_row_are_stored_once(recorder, run):
    file = io.BytesIO()
    Image.frombytes("RGB", (400, 300), random.Random(0).randbytes(360_000)).save(file, "JPEG", quality=95)
    for _ in range(16):
        recorder.trajectory("agent", images=[{"bytes": file.getvalue()}]).end()
    recorder.close()
    assert size_of(run) < 1.3 * len(file.getvalue())
    ((metadata,),) = tuples(run, "SELECT DISTINCT metadata::TEXT || '' FROM trajectories")
    store = Store(run)
    (picture,) = images_in(store, *store.runs, metadata)
    assert Image.open(io.BytesIO(picture)).size == (400, 300)


def test_a_running_rollout_names_its_images(recorder, run):
    pixels = random.Random(0).randbytes(90_000)
    recorder.trajectory("agent", image=Image.frombytes("L", (300, 300), pixels))
    (digest,) = one(run, "FROM trajectories WHERE status = 'running'")["metadata"]["image"]["blobs"]
    assert tuples(run, "SELECT digest, data FROM blobs") == [(digest, pixels)]


def test_large_values_are_copied_when_they_are_given(recorder, run):
    array, image = np.zeros(100_000, np.uint8), Image.new("L", (500, 200))
    with stalled(recorder):
        record_results(recorder, [noise(0, 5_000_000)])  # It fills the socket, so what follows has to wait.
        recorder.trajectory("agent", array=array, image=image).end()
        array += 1
        image.paste(1, (0, 0, 500, 200))
    assert tuples(run, "SELECT data FROM blobs") == [(bytes(100_000),)]


def test_large_values_are_masked(recorder, run):
    register_secret(KEY)
    text = f"{KEY} {noise(0)} {KEY} ?api_key=unknown-1a2b3c {noise(1)}"
    with (
        recorder.trajectory("agent", text=text, file=text[:100_000].encode()) as trajectory,
        trajectory.tool_call("read") as call,
    ):
        call.returned(text)
    expected = text.replace(KEY, "[masked]").replace("unknown-1a2b3c", "[masked]")
    assert tuples(run, "SELECT result FROM tool_calls") == [(expected,)]
    tag, blobs = one(run, "FROM trajectories")["metadata"]["text"], dict(tuples(run, "SELECT digest, data FROM blobs"))
    assert (b"".join(map(blobs.get, tag["blobs"])).decode(), tag["$text"]) == (expected, expected[:4000])
    assert not any(KEY.encode() in path.read_bytes() for path in run.glob("journal/*"))


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist])
def test_of_an_engines_array_only_the_shape_and_a_digest_are_kept(recorder, run, form):
    experts = np.random.default_rng(0).integers(0, 128, (40, 48, 8), dtype=np.uint8)
    changed = experts.copy()
    changed[21, 5, 3] += 1
    for number, array in enumerate((experts, experts.copy(), changed)):
        fields = raw.summarised({"extra": {"routed_experts": form(array), "global_steps": 3}})
        recorder.trajectory("agent", step=number, **fields).end()
    first, again, other = (row["metadata"]["extra"] for row in rows(run, "FROM trajectories ORDER BY step"))
    assert first == again != other
    assert (first["routed_experts"]["shape"], first["global_steps"]) == ([40, 48, 8], 3)
    assert len(json.dumps(first)) < 200
    assert rows(run, "FROM blobs") == []


def test_while_the_disk_stalls_only_large_values_are_dropped_and_each_is_counted(recorder, run, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG_BYTES", 3_000_000)
    with stalled(recorder):
        for seed in range(40):
            record_results(recorder, [noise(seed)])
            record_rollout(recorder)
    assert tuples(run, "SELECT status, count(*) FROM spans GROUP BY ALL") == [("ok", 40 * 7)]
    query = "SELECT count(*) FILTER (length(result) = 300000), count(*) FILTER (result LIKE '%digest missing%')"
    ((whole, missing),) = tuples(run, f"{query} FROM tool_calls")
    assert (whole + missing, whole >= 10, missing >= 20) == (40, True, True)
    assert tuples(run, "SELECT count, reason LIKE 'large values%' FROM losses") == [(missing, True)]


def test_long_results_are_shipped_exported_and_pruned(run, tmp_path):
    with Recorder(tmp_path / "spool", seals=False) as recorder:
        for step in (1, 2):
            record_results(recorder, [noise(0), noise(step)], step)
    spool, target = RunDirectory(recorder.directory), RunDirectory.create(run)
    while (parcel := mirror.collect(spool, mirror.holdings(target))).has_journals:
        mirror.deliver(target, parcel)
        for segment, ends_journal in mirror.complete_segments(target, parcel):
            seal_up_to(target, segment, ends_journal=ends_journal)

    query, file = "SELECT result FROM tool_calls ORDER BY step, position", tmp_path / "second.duckdb"
    assert rollscope("export", "duckdb", run, "--output", file, "--step", "2").returncode == 0
    assert tuples(file, query) == [(noise(0),), (noise(2),)]

    before = size_of(run)
    assert rollscope("prune", run, "--keep-steps", "1", "--yes").returncode == 0
    assert tuples(run, query) == [("[pruned]",), ("[pruned]",), (noise(0),), (noise(2),)]
    assert size_of(run) < 0.6 * before
