import zlib

from hypothesis import given
from hypothesis import strategies as st

from layoutmath.checkpoint.contents.checksums import add_piece, combine

DATA = bytes(range(100, 112))


def pieces_of(spans):
    pieces = []
    for start, stop in spans:
        add_piece(pieces, (start, stop, zlib.crc32(DATA[start:stop])))
    return pieces


@given(st.permutations(range(0, len(DATA), 2)))
def test_pieces_that_tile_the_data_become_one_in_any_order(starts):
    assert pieces_of((start, start + 2) for start in starts) == [(0, len(DATA), zlib.crc32(DATA))]


@given(st.lists(st.sets(st.integers(0, len(DATA)), min_size=2, max_size=2).map(sorted), max_size=8))
def test_pieces_may_overlap_and_leave_gaps(spans):
    pieces = pieces_of(spans)
    assert all(crc == zlib.crc32(DATA[start:stop]) for start, stop, crc in pieces)
    assert combine([(0, len(DATA))], pieces, lambda start, stop: zlib.crc32(DATA[start:stop])) == zlib.crc32(DATA)
