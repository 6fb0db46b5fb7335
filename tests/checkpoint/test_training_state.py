"""The one model of training state, found under the names that each trainer gives it."""

from dataclasses import dataclass

import pytest

from layoutmath import LayoutError
from layoutmath.checkpoint.training.spellings import find

OWN = ["model.embed.weight", "lm_head.weight"]


@dataclass
class Saved:
    name: str
    shape: tuple = (2, 2)


def found(tensors, values=None, ties=None):
    """A name with slashes is a path in a tree."""
    keys = {name.replace("/", "."): tuple(name.split("/")) for name in tensors}
    is_tree = any("/" in name for name in tensors)
    return find({name: Saved(name) for name in keys}, values or {}, keys if is_tree else {}, ties or {})


def names(table):
    return {parameter: saved.name for parameter, saved in table.items()}


@pytest.mark.parametrize(
    ("weight", "moment"),
    [
        ("model/{}", "optimizer/state/{}/exp_avg"),
        ("app/model/{}", "app/optim/state/{}/exp_avg"),
        ("app.model.{}", "app.optim.state.{}.exp_avg"),
        ("model/module._orig_mod.{}", "optimizer/state/{}/exp_avg"),
        ("state_dict/module.{}", "optimizer_states/0/state/module.{}/exp_avg"),
        ("{}", "optimizer/state.{}.exp_avg"),
        ("params/{}", "opt_state/1/0/mu/{}"),
        ("params/params/{}", "opt_state/0/mu/params/{}"),
        ("{}", "adam_m.{}"),
        ("{}", "optimizer.state.exp_avg.{}"),
    ],
)
def test_state_finds_its_parameter(weight, moment):
    state = found([pattern.format(name) for pattern in (weight, moment) for name in OWN])
    for kind, pattern in (("weights", weight), ("master", weight), ("exp_avg", moment)):
        assert names(state.select(kind)) == {name: pattern.format(name).replace("/", ".") for name in OWN}
    assert not state.tensors


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (OWN, OWN),
        (["model.embed.weight", "model.norm.weight"], ["model.embed.weight", "model.norm.weight"]),
        (["model.model.embed.weight", "model.lm_head.weight"], OWN),
        (["app.model.model.embed.weight", "app.model.model.norm.weight"], ["model.embed.weight", "model.norm.weight"]),
        (["app.model.w"], ["w"]),
        (["module.model.w"], ["model.w"]),
        (["model/model.w", "rng/cpu"], ["model.w"]),
        (["model/w", "ema/w"], ["w"]),
        (["student/a.w", "student/b.w"], ["a.w", "b.w"]),
        (["encoder/w", "decoder/w"], ["encoder.w", "decoder.w"]),
        (["w", "dataloader/seed"], ["w"]),
        (["layers.0._checkpoint_wrapped_module._orig_mod.w"], ["layers.0.w"]),
        (["mu.weight", "nu.weight"], ["mu.weight", "nu.weight"]),
    ],
)
def test_weights_without_an_optimizer_lose_only_what_a_trainer_added(saved, own):
    state = found(saved)
    assert list(state.weights) == own
    assert len(state.weights) + len(state.tensors) == len(saved)


NUMBERED = ["model/a", "model/b", "optimizer/state/0/exp_avg", "optimizer/state/1/exp_avg"]


def test_numbered_parameters_are_not_guessed():
    state = found(NUMBERED, {"optimizer.param_groups.0.params": [0, 1]})
    assert list(state.select("weights")) == ["a", "b"]
    assert len(state.tensors) == 2
    with pytest.raises(LayoutError, match="numbers its parameters"):
        state.select("exp_avg")


def test_numbered_parameters_whose_names_are_listed():
    groups = {"params": [0, 1], "param_names": ["b", "a"], "lr": 0.1}
    values = {f"optimizer.param_groups.0.{key}": value for key, value in groups.items()}
    state = found(NUMBERED, {**values, "optimizer.state.0.step": 7, "epoch": 1})
    assert names(state.select("exp_avg")) == {"b": "optimizer.state.0.exp_avg", "a": "optimizer.state.1.exp_avg"}
    assert state.groups == [{"params": ["b", "a"], "lr": 0.1}]
    assert (state.scalars, state.values) == ({"step": {"b": 7}}, {"epoch": 1})


def test_flattened_groups_are_gathered_by_their_settings():
    values = {f"optimizer.param_groups.{name}.lr": rate for name, rate in {"a.w": 1, "b.w": 2, "c.w": 1}.items()}
    assert found(["a.w"], values).groups == [{"lr": 1, "params": ["a.w", "c.w"]}, {"lr": 2, "params": ["b.w"]}]


def test_a_tied_weight_takes_the_master_of_its_owner():
    state = found(["model/a", "model/b", "model/buffer", "optimizer/state/a/master"], ties={"model.b": "model.a"})
    master = "optimizer.state.a.master"
    assert names(state.select("master")) == {"a": master, "b": master, "buffer": "model.buffer"}


def test_the_tree_of_a_state_gives_that_state_again():
    values = {f"app.optim.param_groups.{number}.params": [f"w{number}"] for number in reversed(range(11))}
    state = found(["app/model/w0", "app/optim/state/w0/exp_avg", "app/rng"], {**values, "step": 3})
    assert [group["params"] for group in state.groups] == [[f"w{number}"] for number in range(11)]
    tensors, values = ({".".join(map(str, keys)): leaf for keys, leaf in part.items()} for part in state.tree())
    assert list(tensors) == ["model.w0", "optimizer.state.w0.exp_avg", "app.rng"]
    assert find(tensors, values, {}, {}) == state


@pytest.mark.parametrize(
    ("saved", "kind", "message"),
    [
        (["model/w", "net/w"], "weights", "several models, under 'model', 'net'"),
        (["w", "optim.state.w.exp_avg", "opt.state.w.exp_avg"], "exp_avg", "two optimizers"),
        (["w", "optim.state.w.exp_avg"], "exp_avg2", "no 'exp_avg2'; it has 'weights', 'master', 'exp_avg'"),
    ],
)
def test_refusals(saved, kind, message):
    with pytest.raises(LayoutError, match=message):
        found(saved).select(kind)
