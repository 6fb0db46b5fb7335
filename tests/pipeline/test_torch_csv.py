import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError, pipeline
from tests.pipeline.cases import build, schedules

DUALPIPEV = (
    "0F0,0F1,0F2,3F0,3I0,3W0,3F1,(0F3;3B1)OVERLAP_F_B,(3F2;0B0)OVERLAP_F_B,3B2,(3F3;0B1)OVERLAP_F_B,3B3,0I2,0W2,0I3,0W3\n"
    "1F0,2F0,1F1,2F1,1F2,2B0,(2F2;1B0)OVERLAP_F_B,(1F3;2B1)OVERLAP_F_B,(2F3;1B1)OVERLAP_F_B,2B2,1B2,2I3,1I3,2W3,1W3\n"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "my schedule.csv"


def test_we_write_what_torch_writes(path):
    pipeline.write_csv(build("dualpipev", 2, 4), path)
    assert path.read_text() == DUALPIPEV


@given(schedules(4, 6, slices=1), st.booleans())
def test_round_trip(path, schedule, transfers):
    pipeline.write_csv(schedule, path, transfers=transfers)
    assert pipeline.read_csv(path) == schedule
    evaluation = pipeline.read_csv(path, forward_only=True)
    assert evaluation == build(schedule.name, schedule.stages, schedule.micro_batches, schedule.chunks, 1, True)
    pipeline.write_csv(evaluation, path, transfers=transfers)
    assert pipeline.read_csv(path, forward_only=True) == evaluation


def test_losses_that_torch_would_mix_up_get_a_warning(path):
    schedule = pipeline.check(["0F0 0F1 0B0 0B1", "1F1 1F0 1B0 1B1"])
    with pytest.warns(UserWarning, match="piece 1 runs its forwards out of order"):
        pipeline.write_csv(schedule, path)
    with pytest.warns(UserWarning, match="piece 1 runs its forwards out of order"):
        assert pipeline.read_csv(path) == schedule


@pytest.mark.parametrize(
    "data",
    [
        DUALPIPEV.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n",
        DUALPIPEV.replace("\n", "\r").encode(),
        DUALPIPEV.replace(",", ";").encode(),
        DUALPIPEV.replace(",", "|").encode("utf-32"),
        DUALPIPEV.replace(",", "\t", 5).replace(",", ";", 9).encode(),
        DUALPIPEV.replace(",", " " * 10_000).encode(),
        ('"' + DUALPIPEV).encode(),
        ("sep=;\n" + DUALPIPEV.replace(",", ";").replace("(", '"(').replace("F_B", 'F_B"') + ";;;\n").encode(),
        DUALPIPEV.replace(",", "\t").encode("utf-16"),
        DUALPIPEV.replace(",", " ,\xa0").replace(";", "; ").encode(),
        DUALPIPEV.replace(",", ",,").replace("\n", ",,\n\n").lower().encode(),
    ],
    ids=lambda data: repr(data[:16]),
)
def test_files_as_spreadsheets_save_them(path, data):
    path.write_bytes(data)
    assert pipeline.read_csv(path) == build("dualpipev", 2, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0B0\n\n1F0,1X0", "row 3, cell 2 has '1X0'"),
        ("0F0,,0B0junk", "row 1, cell 3 has '0B0junk'"),
        ("0F,0B0", "row 1, cell 1 has '0F'"),
        ("0F0,0B0,0F0", "repeats 0F0"),
        ("\n", "0 stages"),
    ],
)
def test_faults_name_the_file_and_the_cell(path, text, message):
    path.write_text(text)
    with pytest.raises(LayoutError, match=f"my schedule.csv: .*{message}"):
        pipeline.read_csv(path)


@given(
    st.integers(0, len(DUALPIPEV)), st.integers(0, 9), st.binary(max_size=6) | st.text("019FBIW/;,()\n").map(str.encode)
)
def test_any_bytes_give_a_schedule_that_runs_or_a_refusal(path, at, cut, junk):
    path.write_bytes(DUALPIPEV[:at].encode() + junk + DUALPIPEV[at + cut :].encode())
    schedule = None
    with contextlib.suppress(LayoutError):
        schedule = pipeline.read_csv(path)
    assert schedule is None or pipeline.simulate(schedule).end_time > 0


def test_slices_are_refused_before_the_file_is_touched(path):
    path.write_text("mine")
    with pytest.raises(LayoutError, match="slices"):
        pipeline.write_csv(build("seqpipe", 2, 2), path)
    assert path.read_text() == "mine"
