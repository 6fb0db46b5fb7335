import base64
import json
import os
import pickle
import subprocess
import sys

import pytest

import layoutmath as lm

# What each version of `Layout.to_dict` wrote. Every later release must still read these.
SAMPLES = [
    (
        """{"version": 1, "axes": [["dp", 2], ["tp", 4], ["ep", 2]], "rank_range": [16, 32, 1],
            "dims": [[{"parts": [8, 4, 4], "groups": 2}, {"axis": ["tp"], "uneven": "repeat", "unit": 2,
                      "parts": [8, 8]}], [], [{"axis": ["ep"], "cyclic": 3}]],
            "flat": {"axis": ["dp"], "uneven": "pad"}}""",
        lm.Layout(
            lm.Mesh({"dp": 2, "tp": 4, "ep": 2}, ranks=range(16, 32)),
            (
                (lm.Interleave((8, 4, 4), 2), lm.Cut("tp", uneven="repeat", unit=2, parts=(8, 8))),
                None,
                lm.Cut("ep", cyclic=3),
            ),
            flat=lm.Cut("dp", uneven="pad"),
        ),
    ),
    (
        '{"version": 1, "axes": [["a", 3]], "ranks": [4, 0, 1], "dims": [[{"axis": ["a"], "sizes": [1, 0, 2]}]]}',
        lm.Layout(lm.Mesh({"a": 3}, ranks=[4, 0, 1]), (lm.Cut("a", sizes=(1, 0, 2)),)),
    ),
    (
        '{"version": 1, "shape": [4], "ranks": [2, 7], "boxes": [[[0, 3]], [[2, 4]]]}',
        lm.Layout.from_boxes((4,), {7: [(2, 4)], 2: [(0, 3)]}),
    ),
    (
        """{"version": 2, "axes": [["dp", 2], ["cp", 2], ["x", 3]], "partial": {"dp": "max"},
            "dims": [[{"parts": [2, 2], "groups": 2, "blocks": 4}, {"axis": ["cp"], "uneven": "error", "zigzag": true}],
                     [{"axis": ["x"], "uneven": "ceil", "halo": [1, 2], "periodic": true}]]}""",
        lm.Layout(
            lm.Mesh({"dp": 2, "cp": 2, "x": 3}),
            (
                (lm.Interleave((2, 2), 2, blocks=4), lm.Cut("cp", zigzag=True)),
                lm.Cut("x", uneven="ceil", halo=(1, 2), periodic=True),
            ),
            partial={"dp": "max"},
        ),
    ),
]


@pytest.mark.parametrize(("text", "layout"), SAMPLES, ids=["cuts", "listed ranks", "boxes", "version 2"])
def test_every_version_is_read(text, layout):
    assert lm.Layout.from_dict(json.loads(text)) == layout
    assert layout.to_dict() == json.loads(text)


def damaged(value):
    """Every copy of a JSON value with one part of it removed or replaced."""
    yield from (None, -1, 2**70, 1.5, "x", [], {}, [[0]])
    if isinstance(value, list):
        for i, item in enumerate(value):
            yield value[:i] + value[i + 1 :]
            yield from ([*value[:i], other, *value[i + 1 :]] for other in damaged(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: other} for other in damaged(item))


@pytest.mark.parametrize("text", [text for text, _ in SAMPLES], ids=["cuts", "listed ranks", "boxes", "version 2"])
def test_damaged_data_is_another_layout_or_is_refused(text):
    refused = 0
    for data in damaged(json.loads(text)):
        refusal = lm.LayoutError if isinstance(data, dict) else TypeError
        try:
            layout = lm.Layout.from_dict(data)
        except refusal:
            refused += 1
        else:
            assert lm.Layout.from_dict(layout.to_dict()) == layout
    assert refused > 100


@pytest.mark.parametrize(("changes", "message"), [({"version": 3}, "upgrade"), ({"order": "F"}, "'order'")])
def test_what_a_later_release_adds_is_not_ignored(changes, message):
    with pytest.raises(lm.LayoutError, match=message):
        lm.Layout.from_dict(json.loads(SAMPLES[0][0]) | changes)


def test_the_digest_is_the_same_in_another_process():
    layouts = [layout for _, layout in SAMPLES]
    program = f"from layoutmath import *; print([layout._digest for layout in {layouts}])"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert json.loads(printed) == [layout._digest for layout in layouts]


# A mesh, a cut, an interleave and a plan with its layouts, in the form in which the first release pickles them.
PICKLED = """
gASVswEAAAAAAABdKIwJZnVuY3Rvb2xzjAdwYXJ0aWFsk5SMFGxheW91dG1hdGguY29yZS5tZXNojARNZXNok5SFUihoAX2MAWGUSwJzhX2MBXJhbmtz
jAhidWlsdGluc4wFcmFuZ2WTSwBLAksBh1JzTnRiKVJoAIwUbGF5b3V0bWF0aC5jb3JlLmN1dHOUjANDdXSTlIVSKGgEaAKFhX2MBXBhcnRzSwJzTnRi
KVJoA4wKSW50ZXJsZWF2ZZNLAksChksChlJoAIwUbGF5b3V0bWF0aC5jb3JlLnBsYW6MBHBsYW6TlIVSKGgFSwSFaACMFmxheW91dG1hdGguY29yZS5s
YXlvdXSMEExheW91dC5mcm9tX2RpY3STlIVSKGgGfSiMB3ZlcnNpb26USwGMBGF4ZXOUXV0oaAJLAmVhjARkaW1zlF11hX1OdGIpUmgAaAaFUihoBn0o
aAdLAWgIXV0oaAJLAmVhaAldXX0ojARheGlzXWgCYYwGdW5ldmVujAVlcnJvcnVhYXWFfU50YilSh30oaAhLAIWMBnJvdGF0ZUsBjARvdmVyKYwFbm9k
ZXNOdU50YilSZS4=
"""


def test_pickles_of_the_first_release_still_open():
    mesh, cut, interleave, plan = pickle.loads(base64.b64decode(PICKLED))
    assert (mesh, cut, interleave) == (lm.Mesh({"a": 2}), lm.Cut("a", parts=2), lm.Interleave((2, 2), 2))
    assert (plan.shape, plan.src, plan.dst) == ((4,), lm.Layout(mesh), lm.Layout(mesh, ("a",)))
