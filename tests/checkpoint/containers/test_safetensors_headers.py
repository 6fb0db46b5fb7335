"""A header that is scanned gives what its JSON gives, and every other spelling is left to the JSON parser."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from layoutmath.checkpoint.formats.containers import safetensors

TEXT = st.text('ab.0 "\\{}:,é\n', max_size=6) | st.just('"x":{"dtype":"U8","shape":[],"data_offsets":[0,1]}')
NUMBERS = st.integers(0, 3) | st.integers(-1, 2**64)
ENTRY = st.builds(
    lambda *values: dict(zip(("dtype", "shape", "data_offsets"), values, strict=True)),
    st.sampled_from(["F32", "U8"]),
    st.lists(NUMBERS, max_size=2),
    st.tuples(NUMBERS, NUMBERS),
)
ONE = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'


def compact(notes, entries):
    return json.dumps(({"__metadata__": notes} if notes else {}) | entries, separators=",:", ensure_ascii=False)


def columns(entries):
    rows = [entries.entry(row) for row in range(len(entries.names))]
    return list(entries.names), entries.kinds.batch_of.tolist(), entries.offsets.tolist(), rows, entries.notes


@given(st.builds(compact, st.dictionaries(TEXT, TEXT, max_size=2), st.dictionaries(TEXT, ENTRY, max_size=3)))
@example(f'{{"a":{ONE},"a":{ONE}}}')
@example(f'{{"__metadata__":{ONE}}}')
@example(f'{{"__metadata__":{{"k":"v"}},"b":{{"c":"d"}},"a":{ONE}}}')
@example(f'{{"outer":{{"a":{ONE}}}}}')
@example(f'{{"a":{ONE}"b":{ONE}}}')
def test_scanning_agrees_with_parsing(text):
    if (scanned := safetensors._scan(text.encode())) is not None:
        assert columns(scanned) == columns(safetensors._load(text.encode()))


def test_the_usual_spelling_is_scanned():
    scanned = safetensors._scan(f'{{"__metadata__":{{"format":"pt"}},"a":{ONE},"b":{ONE}}}  '.encode())
    assert (scanned.names, scanned.notes) == (["a", "b"], {"format": "pt"})
