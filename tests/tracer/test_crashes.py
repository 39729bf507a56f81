"""Kills, forks and torn files. ROLLSCOPE_KILLS sets how many random kills there are."""

import json
import os
import random
import subprocess
import threading
import time

from rollscope.queries import Store, stuck_calls
from rollscope.tracer import Recorder
from rollscope.tracer.format.layout import RunDirectory
from support.runs import eventually, has_ended, python, record_rollout, rows, tuples
from support.writers import writer_process

KILLS = int(os.environ.get("ROLLSCOPE_KILLS", 8))

# It prints a number once `flush` has acknowledged that rollout. Small segments keep the writer process sealing.
WRITER = """
    import itertools, sys
    from rollscope.tracer import Recorder
    recorder = Recorder(sys.argv[1], segment_bytes=100_000)
    print(recorder.writer, flush=True)
    for number in itertools.count():
        with recorder.trajectory("agent", step=int(sys.argv[2]), sample_index=number) as trajectory:
            with trajectory.tool_call("tool") as call:
                call.returned("x" * (number % 7 * 10_000))
        if recorder.flush(timeout=0.5):
            print(number, flush=True)
"""

HANGS = """
    import sys, time
    from rollscope.tracer import Recorder
    recorder = Recorder(sys.argv[1])
    recorder.trajectory("done").end()
    recorder.trajectory("open").tool_call("hangs")
    recorder.flush()
    print(recorder.writer, flush=True)
    time.sleep(3600)
"""


def start(source, run, *arguments):
    process = python(source, run, *arguments, stdout=subprocess.PIPE)
    return process, writer_process(run, process.stdout.readline().strip())


def test_random_kills_beside_a_live_reader_lose_nothing_acknowledged_and_double_nothing(run):
    RunDirectory.create(run)
    rng, store, acknowledged, doubled, done = random.Random(0), Store(run), set(), [], threading.Event()

    def read():
        while not done.wait(0.05):
            store.refresh()
            with store.connection.cursor() as cursor:
                doubled.extend(cursor.sql("SELECT span_id FROM spans GROUP BY ALL HAVING count(*) > 1").fetchall())

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for kill in range(KILLS):
            worker, writer = start(WRITER, run, kill)
            time.sleep(rng.uniform(0.1, 1.0))
            if kill % 2:  # The writer process seals. Its worker goes with it, as when a node is lost.
                writer.kill()
            worker.kill()
            acknowledged |= {(kill, int(line)) for line in worker.communicate()[0].split()}
            eventually(lambda writer=writer: has_ended(writer))
        assert reader.is_alive()
    finally:
        done.set()
        reader.join()

    query = """SELECT t.step, sample_index FROM trajectories t JOIN tool_calls c USING (trajectory_id)
               WHERE t.status = 'ok' AND length(result) = sample_index % 7 * 10000"""
    found = tuples(run, query)
    print(
        f"{KILLS} kills, {len(acknowledged)} acknowledged rollouts, {len(list(run.glob('sealed/*')))} sealed segments"
    )
    assert len(acknowledged) > KILLS
    assert (acknowledged - set(found), len(found) - len(set(found)), doubled) == (set(), 0, [])


def test_a_killed_process_is_sealed_with_its_open_work_lost(run):
    process, writer = start(HANGS, run)
    process.kill()
    process.communicate()
    eventually(lambda: has_ended(writer))
    assert list(run.glob("journal/*")) == []
    assert tuples(run, "SELECT status FROM spans ORDER BY started_at") == [("ok",), ("lost",), ("lost",)]


def test_a_journal_that_died_with_its_node_is_read_counted_and_sealed_by_a_later_job(run):
    process, writer = start(HANGS, run)
    writer.kill()
    process.kill()
    process.communicate()
    (journal,), (status_file,) = run.glob("journal/*"), run.glob("writers/*")
    journal.write_bytes(journal.read_bytes()[:-5])
    yesterday = time.time() - 86_400
    status_file.write_text(
        json.dumps(json.loads(status_file.read_text()) | {"updated_at": yesterday, "heard_at": yesterday})
    )

    for is_sealed in (False, True):
        assert tuples(run, "SELECT agent, status FROM trajectories ORDER BY 1") == [("done", "ok"), ("open", "lost")]
        assert tuples(run, "SELECT reason, count FROM losses") == [("journal records were damaged or cut off", 1)]
        assert journal.exists() != is_sealed
        os.utime(status_file, (yesterday, yesterday))
        Recorder(run).close()


def test_a_segment_that_is_both_journal_and_sealed_counts_once(recorder, run):
    record_rollout(recorder)
    recorder.flush()
    (journal,) = run.glob("journal/*")
    content = journal.read_bytes()
    recorder.close()
    journal.write_bytes(content)
    assert len(rows(run, "FROM trajectories")) == 1


def test_a_killed_writer_process_is_replaced_and_the_kill_is_shown(recorder, run):
    with recorder.trajectory("across"):
        recorder.flush()
        writer = writer_process(run, recorder.writer)
        writer.kill()
        eventually(lambda: has_ended(writer))
        record_rollout(recorder)
        eventually(lambda: recorder.flush(timeout=1))
    assert tuples(run, "SELECT agent, status FROM trajectories ORDER BY 1") == [("across", "ok"), ("agent", "ok")]
    assert "was killed" in rows(run, "FROM losses")[0]["reason"]
    assert stuck_calls(Store(run), after=0) == []


def test_a_forked_child_cannot_touch_its_parents_journal(run):
    process = python(
        """
        import os, sys
        from rollscope.tracer import Recorder
        recorder = Recorder(sys.argv[1])
        with recorder.trajectory("parent"):
            if os.fork() == 0:
                recorder.trajectory("inherited").end()
                Recorder(sys.argv[1]).trajectory("child").end()
                sys.exit()
            os.wait()
        """,
        run,
        stderr=subprocess.PIPE,
    )
    assert "inherited through fork" in process.communicate()[1]
    assert tuples(run, "SELECT agent, status FROM trajectories ORDER BY 1") == [("child", "ok"), ("parent", "ok")]
    assert tuples(run, "SELECT count, contains(reason, 'forked child') FROM losses") == [(1, True)]
