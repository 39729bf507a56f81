from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from rollscope.tracer.format.frames import MAGIC, Frame, FrameReader, Kind

payloads = st.lists(st.binary(max_size=30) | st.just(MAGIC), max_size=3).map(b"".join)
frames = st.lists(st.builds(Frame, st.sampled_from(Kind), st.integers(0, 2**64 - 1), payloads), min_size=1, max_size=6)


def packed(frames):
    return b"".join(frame.pack() for frame in frames)


def read_in_pieces(stream, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=8)))
    reader = FrameReader()
    return reader, [
        frame for start, end in pairwise([0, *cuts, len(stream)]) for frame in reader.feed(stream[start:end])
    ]


@given(frames, st.data())
def test_frames_survive_being_cut_anywhere(frames, data):
    reader, found = read_in_pieces(packed(frames), data)
    assert (found, reader.damaged, reader.has_partial_frame) == (frames, 0, False)


@given(frames, st.data())
def test_a_torn_tail_costs_only_the_last_frame(frames, data):
    missing = data.draw(st.integers(1, len(frames[-1].pack()) - 1))
    reader, found = read_in_pieces(packed(frames)[:-missing], data)
    assert (found, reader.has_partial_frame) == (frames[:-1], True)


@given(frames, frames, frames, st.data())
def test_a_changed_byte_costs_only_its_frame_and_is_counted(before, victims, after, data):
    victim = bytearray(victims[0].pack())
    victim[data.draw(st.integers(0, len(victim) - 1))] ^= data.draw(st.integers(1, 255))
    reader, found = read_in_pieces(packed(before) + victim + packed(after), data)
    assert (found, reader.damaged) == (before + after, 1)


@given(st.binary(max_size=200), frames, st.data())
def test_reading_recovers_after_any_rubbish(rubbish, frames, data):
    assert read_in_pieces(rubbish + packed(frames), data)[1] == frames
