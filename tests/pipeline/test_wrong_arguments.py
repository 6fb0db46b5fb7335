import pytest

from layoutmath import LayoutError, pipeline

SCHEDULE = pipeline.schedule("gpipe", stages=1, micro_batches=1)
LAYER = pipeline.Layer(forward=1)


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda: pipeline.check(["0F0 0B0"], name=1), TypeError, "name must be a string"),
        (lambda: pipeline.Layer(forward=1, recompute=[(1, 1)]), TypeError, "must map names"),
        (lambda: pipeline.Layer(forward=1, recompute=dict.fromkeys("abcdefghijklmnopq", (1, 1))), LayoutError, "limit"),
        (lambda: pipeline.balance(SCHEDULE, iter([LAYER])), TypeError, "list of Layer"),
        (lambda: pipeline.balance(SCHEDULE, [LAYER] * 1025), LayoutError, "limit is 1024"),
        (lambda: pipeline.write_trace(SCHEDULE, "unused.json"), TypeError, "must come from pipeline.simulate"),
    ],
)
def test_the_message_names_the_cause(ask, error, message):
    with pytest.raises(error, match=message):
        ask()


def test_a_csv_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(LayoutError, match="larger than the limit"):
        pipeline.read_csv(tmp_path / "huge.csv")
