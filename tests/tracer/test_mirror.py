import random

from rollscope.tracer import Recorder
from rollscope.tracer.format.layout import RunDirectory
from rollscope.tracer.writer import mirror
from rollscope.tracer.writer.segments import seal_up_to
from support.runs import byte_tokenizer, record_rollout, rows, tuples


def test_parcels_that_are_lost_repeated_or_half_delivered_double_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PARCEL_BYTES", 5000)
    rng, target = random.Random(0), RunDirectory.create(run)
    recorder = Recorder(tmp_path / "spool", tokenizer=byte_tokenizer(), seals=False, segment_bytes=6000)
    spool = RunDirectory(recorder.directory)

    def ship():
        parcel = mirror.collect(spool, mirror.holdings(target))
        accident = rng.choice(["none", "none", "lost", "repeated", "half"])
        if accident == "half" and parcel.chunks and parcel.chunks[0][1]:
            segment, offset, data = parcel.chunks[0]
            mirror.deliver(target, mirror.Parcel(chunks=[(segment, offset, data[: len(data) // 2])]))
        elif accident != "lost":
            for _ in range(1 + (accident == "repeated")):
                mirror.deliver(target, parcel)
                for segment, ends_journal in mirror.complete_segments(target, parcel):
                    seal_up_to(target, segment, ends_journal=ends_journal)
        return parcel.has_journals

    with recorder.trajectory("long"):
        for step in range(60):
            record_rollout(recorder, step=step)
            recorder.flush()
            if rng.random() < 0.4:
                ship()
    recorder.close()
    while ship():
        pass

    assert tuples(run, "SELECT count(*), count(DISTINCT span_id), min(status), max(status) FROM spans") == [
        (301, 301, "ok", "ok")
    ]
    assert (rows(run, "FROM losses"), spool.journal_segments(), len(list(run.glob("tokenizers/*")))) == ([], [], 1)
