import json
from pathlib import Path

import pytest

from layoutmath import pipeline
from layoutmath.cli import main

SIZES = ["--stages", "2", "--micro-batches", "4"]
MODEL = Path(__file__).with_name("model_v1.json")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table(capsys):
    assert main(["schedule", "gpipe", "1f1b", "vpp2", *SIZES, "--memory", "3"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "schedule  chunks  step   idle  ideal  imbalance  communication  recompute  memory",
        "vpp2           2  13.5  11.1%  11.1%       0.0%           0.0%       0.0%       2",
        "1f1b           1    15  20.0%  20.0%       0.0%           0.0%       0.0%       2",
        "gpipe          1    15  20.0%  20.0%       0.0%           0.0%       0.0%       4  stage 0 lacks 1",
    ]


def test_the_way_out_of_too_little_memory_works(capsys):
    assert main(["schedule", *SIZES, "--memory", "1.5"]) == 1
    assert "--chunks 1 --slices N" in capsys.readouterr().err
    assert main(["schedule", *SIZES, "--memory", "1.5", "--chunks", "1", "--slices", "2"]) == 0


@pytest.mark.parametrize("words", [["--memory", "80G"], ["--forward", "1,2ms"], ["--latency", "5us"]])
def test_a_unit_is_refused_with_the_way_out(capsys, words):
    assert main(["schedule", *SIZES, *words]) == 2
    assert "leave out the unit" in capsys.readouterr().err


def test_chunks_divide_each_stages_costs(capsys):
    costs = ["--forward", "2,4", "--weight", "1", "--recompute", "1,0", "--parameters", "6", "--latency", "0.5"]
    assert main(["schedule", *SIZES, *costs, "--slices", "2", "--blocking", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert len(rows) == 8
    tables = {"forward": [[1, 2]] * 2, "weight": 0.5, "recompute": [[0.5, 0]] * 2, "parameters": 3, "activation": 0.5}
    zbv = pipeline.simulate(pipeline.schedule("zbv", stages=2, micro_batches=4), **tables, latency=0.5, blocking=True)
    assert (rows["zbv"]["end_time"], rows["zbv"]["peak_memory"]) == (zbv.end_time, list(zbv.peak_memory))


def test_links_stages_and_micro_batches_may_differ(capsys):
    sizes = ["--stages", "3", "--micro-batches", "2", "--forward-only"]
    costs = ["--latency", "1,10", "--time-scale", "1,3", "--activation-scale", "5,1", "--memory", "9,4,9"]
    assert main(["schedule", "gpipe", *sizes, *costs, "--json"]) == 1
    output = capsys.readouterr()
    (row,) = json.loads(output.out)
    assert (row["end_time"], row["peak_memory"]) == (1 + 3 * 3 + 11, [5, 5, 5])
    assert "--memory 9,4,9; under the nearest, stage 1 lacks 1" in output.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--stages", "4096", "--micro-batches", "4096"], "over the limit"),
        (["--stages", "64", "--micro-batches", "4096", "--picture", "step.png"], "blocks"),
        ([*SIZES, "--picture", "step.jpg"], "must end in"),
        ([*SIZES, "--csv", "absent/best.csv"], "there is no folder absent"),
        ([*SIZES, "--csv", "best", "--trace", "./best"], "two outputs"),
        ([*SIZES, "--trace", "."], "is a folder"),
        ([*SIZES, "--model", "absent.json"], "absent.json"),
        ([*SIZES, "--time-scale", "1,2"], "--time-scale has 2 numbers, but there are 4 micro-batches"),
        (["--stages", "3", "--micro-batches", "4", "--latency", "1,2"], "--latency has no number for the link"),
    ],
)
def test_refusals_come_before_any_schedule_is_built(capsys, monkeypatch, words, message):
    if "--picture" in words:
        pytest.importorskip("matplotlib")
    monkeypatch.setattr("layoutmath.cli.schedule.from_recipe", None)
    assert main(["schedule", *words]) == 1
    assert message in capsys.readouterr().err


def test_files_out_and_in(capsys):
    assert main(["schedule", "gpipe", "zbv", *SIZES, "--csv", "best.csv", "--trace", "best.json"]) == 0
    assert pipeline.read_csv("best.csv") == pipeline.schedule("zbv", stages=2, micro_batches=4)
    assert sum(event["ph"] == "X" for event in json.loads(Path("best.json").read_text())["traceEvents"]) == 48
    capsys.readouterr()
    assert main(["schedule", "best.csv", "zbv", "--json"]) == 0
    mine, built = json.loads(capsys.readouterr().out)
    assert mine == built | {"name": "best"}
    assert main(["schedule", "best.csv", "--trace", "./best.csv"]) == 1
    assert pipeline.read_csv("best.csv").stages == 2
    assert main(["schedule", "best.csv", "--stages", "3"]) == 1
    assert "best.csv has 2 stages, but the comparison is of 3" in capsys.readouterr().err


def test_the_picture_has_every_kind_of_block():
    pytest.importorskip("matplotlib")
    assert main(["schedule", "dualpipev", *SIZES, "--memory", "3", "--picture", "step.svg"]) == 0
    picture = Path("step.svg").read_text()
    assert all(word in picture for word in ("dualpipev: 13,", "backward", "weight gradient", "stage 1", "memory"))


def test_a_model_is_balanced(capsys):
    layer = pipeline.Layer(forward=2, activation=10, parameters=5, recompute={"full": (2, 1)})
    head, tail = (
        pipeline.Layer(forward=1, parameters=20),
        pipeline.Layer(forward=3, backward=5, weight=2, parameters=20),
    )
    best = pipeline.compare([layer] * 7, stages=2, micro_batches=4, head=head, tail=tail, memory=80)[0]
    assert main(["schedule", *SIZES, "--model", str(MODEL), "--memory", "80", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)[0]
    assert (row["end_time"], row["recompute"]) == (best.simulation.end_time, list(best.recompute))
    assert main(["schedule", "1f1b", *SIZES, "--model", str(MODEL), "--memory", "90"]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == ["    0      84  0-3 (2 full)", "    1      65  4-6"]


@pytest.mark.parametrize(
    ("words", "model", "message"),
    [
        ([], None, "give --stages and --micro-batches"),
        (["pipedream", *SIZES], None, "'pipedream' is neither a file nor one of gpipe"),
        (["zbv", "gpipe", *SIZES, "--chunks", "3"], None, "the nearest that these schedules can serve is 2"),
        ([*SIZES, "--forward", "1,2,3"], None, "--forward has 3 numbers, but there are 2 stages"),
        ([*SIZES, "--backward", "1,nan"], None, "--backward[1] is nan"),
        (
            [*SIZES, "--memory", "1"],
            None,
            "no schedule in the table fits in --memory 1; under the nearest, stage 0 lacks 1",
        ),
        (["zbv", *SIZES, "--weight", "1,3"], None, "--weight exceeds --backward"),
        ([*SIZES, "--forward", "1"], {"layers": []}, "both give costs"),
        (SIZES, {"version": 2}, "model.json: its version is 2"),
        (SIZES, {"layers": [{"foward": 1}]}, "layers[0]: it has the unknown key 'foward'"),
        (SIZES, {"layers": [{"forward": "1"}]}, "layers[0]: forward must hold numbers"),
        (SIZES, {"layers": [{"forward": 1, "count": 10**9}]}, "count of layers[0]"),
        (SIZES, {"layers": [], "tail": {}}, "tail: it has no forward"),
    ],
)
def test_refusals_take_one_line(capsys, words, model, message):
    Path("model.json").write_text(json.dumps(model))
    assert main(["schedule", *words, *(["--model", "model.json"] if model else [])]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
