"""Show which ranks hold each part of a tensor or, with two layouts, what moves between them.

A layout is written as Python prints it, or in short as MESH:DIMS. In DIMS, _ leaves a dim whole, + joins one cut to
the next, and options are those of Layout and Cut. A second layout may leave out "MESH:" to use the first one's mesh,
but has its own options. Ranks in brackets hold a cell as a ghost cell, and + stands between partial sums.
"""

import argparse
import os
import re
import sys
from pathlib import Path

import layoutmath as lm
from layoutmath.cli.grids import layout_grids, shard_shapes, to_text, traffic_grid
from layoutmath.cli.notation import parse_layout
from layoutmath.cli.text import printable

EXAMPLES = """
layoutmath show 8x6 dp=2,tp=2:tp,_
layoutmath show 10x6 dp=2,tp=2:tp+dp,uneven=ceil
layoutmath show 12x12 'r=2,c=2:r(cyclic=2),c(cyclic=3)' --picture cyclic.png
layoutmath show 16 'cp=4:cp(zigzag=True)'
layoutmath show 8x8 'x=2,y=2:x(halo=1),y(halo=1,periodic=True)'
layoutmath show 8x6 dp=2,tp=2:dp,partial=tp dp,tp
layoutmath show 8x6 tp=4:tp _,tp,uneven=balanced
layoutmath show 7x9x5 p=2,q=2:p,q,_,uneven=balanced p,_,q,uneven=balanced
layoutmath show 12 tp=2:tp 'tp=3,ranks=range(2,5):tp'
layoutmath show 8x6 "Layout(Mesh({'tp': 4}), ('tp',))"
"""


def integers(text: str) -> tuple[int, ...]:
    words = re.split(r"\s*[xX,]\s*", text.strip("()[], "))
    try:
        return () if words == [""] else tuple(map(int, words))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.40} must be whole numbers, as in 8x6 or 1,0") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", metavar="SHAPE", type=integers, help="the tensor's, as 8x6 or 8,6")
    parser.add_argument("src", metavar="LAYOUT")
    parser.add_argument("dst", metavar="TO", nargs="?", help="a second layout: show the plan from the first to it")
    parser.add_argument("--axes", type=integers, help="transpose on the way, as 1,0")
    parser.add_argument("--picture", metavar="FILE", type=Path, help="also draw it, as .png, .svg or .pdf")
    parser.add_argument("--title", default="", help="a line above the picture")
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto", help="auto: in a terminal")


def run(arguments: argparse.Namespace) -> int:
    src = parse_layout(arguments.src)
    views, traffic = [("", src, arguments.shape)], []
    if arguments.dst is not None:
        plan = lm.plan(arguments.shape, src, parse_layout(arguments.dst, src.mesh), axes=arguments.axes)
        views = [("before", src, plan.shape), ("after", plan.dst, plan.dst_shape)]
        traffic.append(traffic_grid(plan))
    elif arguments.axes is not None:
        raise lm.LayoutError("--axes transposes on the way to a second layout, but only one is given")

    in_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    colour = in_terminal if arguments.color == "auto" else arguments.color == "always"
    grids, paragraphs = [], []
    for title, layout, shape in views:
        panels = layout_grids(layout, shape, title)
        grids += panels
        texts = [to_text(panel, colour=colour) for panel in panels]
        paragraphs.append("\n".join([printable(repr(layout)), *texts, shard_shapes(layout, shape)]))
    paragraphs += [to_text(grid, colour=colour) for grid in traffic]
    if arguments.picture:
        from layoutmath.cli.pictures import draw_grids

        draw_grids(grids + traffic, arguments.picture, arguments.title)
    print("\n\n".join(paragraphs))
    return 0
