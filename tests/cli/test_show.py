import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import reference
from layoutmath.cli import main
from layoutmath.cli.grids import layout_grids, rank_list
from layoutmath.cli.notation import parse_layout
from tests.strategies import generated, marked, random_placed

MESH = lm.Mesh({"dp": 2, "tp": 4})


@given(generated(random_placed) | generated(random_placed, extras=True))
def test_a_printed_layout_reads_back(case):
    layout = case.layout.build()
    assert parse_layout(repr(layout)) == parse_layout(repr(case.layout)) == layout


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("dp=2,tp=4:", lm.Layout(MESH)),
        (" dp = 2, tp = 4 : _, tp ", lm.Layout(MESH, (None, "tp"))),
        ("dp=2,tp=4:tp+dp,uneven=ceil", lm.Layout(MESH, (("tp", "dp"),), uneven="ceil")),
        ("dp=2,tp=4:Cut((tp,dp))", lm.Layout(MESH, (lm.Cut(("tp", "dp")),))),
        ("dp=2,tp=4:tp,flat=dp(uneven=pad)", lm.Layout(MESH, ("tp",), flat=lm.Cut("dp", uneven="pad"))),
        ("dp=2,tp=4:Interleave((4,4),2)+tp+dp", lm.Layout(MESH, ((lm.Interleave((4, 4), 2), "tp", "dp"),))),
        ("p=2,ranks=[5,3]:p(sizes=(1,2))", lm.Layout(lm.Mesh({"p": 2}, ranks=[5, 3]), (lm.Cut("p", sizes=(1, 2)),))),
    ],
)
def test_the_short_form(text, layout):
    assert parse_layout(text) == layout


@pytest.mark.parametrize(
    "text",
    [
        *("tp", "tp:tp", "tp=2,tp=2:tp", "tp=2:tp,flat", "tp=2:tp) + (1", "tp=2:**x", "tp=2.5:tp", "tp=2:tp(1)"),
        *(
            "Layout(Mesh({'a': 2, 'a': 3}))",
            "Layout.__class__",
            "Layout(Mesh({})), 1",
            "Layout(" * 5000,
            "tp=2:" + "+".join(["tp"] * 5000),
        ),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_layout_is_refused(text):
    with pytest.raises(lm.LayoutError):
        parse_layout(text)


def test_nothing_in_a_layout_is_run(tmp_path):
    with pytest.raises(lm.LayoutError, match="not part of a layout"):
        parse_layout(f"Layout(open({str(tmp_path / 'made')!r}, 'w'))")
    assert not list(tmp_path.iterdir())


def ranks_in(text):
    ranks = []
    for word in text.split(","):
        if ".." in word:
            second, last = map(int, word.split(".."))
            ranks += range(second, last + 1, second - ranks[-1])
        else:
            first, *rest = map(int, word.split("-"))
            ranks += range(first, max([first, *rest]) + 1)
    return ranks


@given(st.sets(st.integers(0, 12), min_size=1) | st.builds(range, st.integers(0, 3), st.just(40), st.integers(1, 9)))
def test_rank_lists_read_back(ranks):
    assert ranks_in(rank_list(ranks)) == sorted(ranks)


@given(generated(random_placed).filter(lambda case: np.prod(case.shape[:-2]) <= 16 and all(case.shape)))
def test_every_cell_names_the_ranks_that_hold_it(case):
    layout, twin, tensor = case.layout.build(), case.layout.build(reference), marked(case.shape)
    held = {rank: set(twin.shard(tensor, rank).flat) for rank in layout.mesh.ranks}
    for grid in layout_grids(layout, case.shape):
        spans = [list(map(int, span.split(":"))) for span in re.findall(r"\d+(?::\d+)?", grid.title)]
        panel = np.atleast_2d(tensor[tuple(slice(span[0], max(span[-1], span[0] + 1)) for span in spans)])
        for i, j in np.ndindex(len(grid.cells), len(grid.cells[0])):
            for element in panel[..., slice(*grid.rows.edges[i : i + 2]), slice(*grid.columns.edges[j : j + 2])].flat:
                assert ranks_in(grid.cells[i][j].text) == sorted(rank for rank in held if element in held[rank])


@pytest.mark.parametrize(
    ("shape", "text", "cells"),
    [
        ((8,), "p=2:p(zigzag=True)", ["0", "1", "1", "0"]),
        ((8,), "p=2:p(halo=(1,0))", ["0", "0[1]", "1"]),
        ((8,), "p=2:p(halo=1,periodic=True)", ["0[1]", "0", "0[1]", "1[0]", "1", "1[0]"]),
        ((2, 2), "x=2,y=2:x(halo=1),y(halo=1)", ["0[1-3]", "1[0,2,3]", "2[0,1,3]", "3[0-2]"]),
        ((4,), "dp=2,tp=2:_,partial=dp", ["0,1+2,3"]),
        ((4,), "dp=2,tp=2:tp,partial={dp:max}", ["max(0|2)", "max(1|3)"]),
    ],
)
def test_ghost_cells_and_partial_values_are_marked(shape, text, cells):
    (grid,) = layout_grids(parse_layout(text), shape)
    assert [cell.text for row in grid.cells for cell in row] == cells


def test_a_plan_that_is_a_collective_says_so(capsys):
    assert main(["show", "4x6", "p=2:partial=p", "p"]) == 0
    assert "24 elements move: reduce_scatter over p\n" in capsys.readouterr().out


def test_a_plan_in_the_terminal(capsys):
    assert main(["show", "4x6", "p=2:p", "p=3:_,p"]) == 0
    assert capsys.readouterr().out.split("\n\n")[1:] == [
        "Layout(Mesh({'p': 3}), (None, 'p'))\nafter\n"
        "dim 0 \\ dim 1  0:2  2:4  4:6\n"
        "          0:4   0    1    2\n"
        "shards: (4, 2) on 0-2",
        "16 elements move\nfrom rank \\ to rank  0  1  2\n                  0  4  4  4\n                  1  4  4  4\n",
    ]
    assert main(["show", "(4, 6)", "p=2:p", "_,p", "--axes", "1,0", "--color", "always"]) == 0
    shown = capsys.readouterr().out
    assert "\n0 elements move" in shown
    assert len(set(re.findall(r"48;5;(\d+)m", shown))) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["10", "p=4:p"], "ceil"),
        (["8000000", "p=2:p(cyclic=100)"], "more than 4096 cells"),
        (["8", "p=1000000:"], "more than 4096 ranks"),
        (["8", "p=2:p", "--axes", "0"], "only one is given"),
        (["eight", "p=2:p"], "eight"),
    ],
)
def test_refusals_take_one_line(capsys, words, message):
    assert main(["show", *words]) != 0
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


def test_pictures(tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    assert main(["show", "8x6", "p=2:p(sizes=(6,2))", "--picture", str(tmp_path / "rows.PNG")]) == 0
    pixels = np.round(255 * image.imread(tmp_path / "rows.PNG", "png")[..., :3])
    first, second = ((pixels == list(bytes.fromhex(colour))).all(axis=-1).sum() for colour in ("9ecae1", "fdbe85"))
    assert first / second == pytest.approx(3, rel=0.1)

    title = r"$\nonsense$ <script>"
    assert main(["show", "2x4x4", "p=2:p", "_,p", "--picture", str(tmp_path / "plan.svg"), "--title", title]) == 0
    assert "<script>" not in (tmp_path / "plan.svg").read_text()
    assert main(["show", "8", "p=2:p", "--picture", str(tmp_path / "rows.txt")]) == 1
    assert ".png, .svg, .pdf" in capsys.readouterr().err
    assert main(["show", "0x4", "p=2:p", "--picture", str(tmp_path / "empty.png")]) == 1
    assert "nothing to draw" in capsys.readouterr().err


def test_a_picture_without_matplotlib_says_what_to_install(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "layoutmath.cli.pictures", raising=False)
    assert main(["show", "8", "p=2:p", "--picture", str(tmp_path / "rows.png")]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err
