"""torch's optimizers resume in one process, from our checkpoints and from those of `torch.save`."""

from functools import partial

import pytest
import torch

import layoutmath as lm
from layoutmath import checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTIMIZERS = {
    "Adafactor": torch.optim.Adafactor,
    "AdamW": torch.optim.AdamW,
    "L-BFGS": partial(torch.optim.LBFGS, lr=0.01, max_iter=3),
    "SGD": partial(torch.optim.SGD, lr=0.01),
}


def trainer(seed, steps=0, kind="AdamW"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))
    optimizer = OPTIMIZERS[kind](model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3], 0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    losses(state, steps)
    return state


def losses(state, steps=3):
    def loss():
        state["optimizer"].zero_grad()
        value = (state["model"](torch.arange(12.0).view(4, 3).sin()) - 1).square().sum()
        value.backward()
        return value.item()

    return [(state["optimizer"].step(loss), state["scheduler"].step())[0] for _ in range(steps)]


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_new_optimizer_goes_on_as_the_saved_one_does(tmp_path, kind, format):
    saved = trainer(0, 2, kind)
    checkpoint.save(tmp_path / "a", saved, format=format)
    assert losses(checkpoint.load(tmp_path / "a", out=trainer(1, 0, kind))) == losses(saved)


@pytest.mark.parametrize("steps", [0, 2])
def test_an_optimizer_that_was_saved_by_numbers_is_loaded_by_them(tmp_path, steps):
    saved = trainer(0, steps)
    dicts = {name: part.state_dict() for name, part in saved.items()}
    torch.save(dicts, tmp_path / "torchs.pt")
    checkpoint.save(tmp_path / "ours", dicts)
    expected = losses(saved)
    for source in ("torchs.pt", "ours"):
        assert losses(checkpoint.load(tmp_path / source, out=trainer(1))) == expected


def test_each_object_may_be_a_checkpoint_of_its_own(tmp_path):
    saved, new = trainer(0, 2), trainer(1)
    for name in saved:
        checkpoint.save(tmp_path / name, saved[name])
        checkpoint.load(tmp_path / name, out=new[name])
    assert losses(new) == losses(saved)


def test_other_groups_are_refused_before_the_model_is_touched(tmp_path):
    checkpoint.save(tmp_path / "a", trainer(0, 2))
    state = trainer(1)
    state["optimizer"] = torch.optim.AdamW([{"params": [own]} for own in state["model"].parameters()])
    with pytest.raises(lm.LayoutError, match="parameter groups of 'optimizer'"):
        checkpoint.load(tmp_path / "a", out=state)
    torch.testing.assert_close(state["model"].state_dict(), trainer(1)["model"].state_dict(), rtol=0, atol=0)


def test_the_state_of_a_plain_shard_is_cut_as_that_is(tmp_path):
    saved = trainer(0, 2)
    checkpoint.save(tmp_path / "a", saved)
    state = trainer(1)
    state["model"][2].weight.data = torch.zeros(3, 2)
    columns = lm.Layout(lm.Mesh({"tp": 2}), (None, "tp"))
    with pytest.raises(lm.LayoutError, match=r"'optimizer.state.2.weight.exp_avg'.*\(3, 4\), but out has"):
        checkpoint.load(tmp_path / "a", {"model.2.weight": columns}, rank=1, out=state)
    names = ["model.2.weight", "optimizer.state.2.weight.exp_avg", "optimizer.state.2.weight.exp_avg_sq"]
    checkpoint.load(tmp_path / "a", dict.fromkeys(names, columns), rank=1, out=state)
    found, whole = (own["optimizer"].state[own["model"][2].weight]["exp_avg"] for own in (state, saved))
    assert torch.equal(found, whole[:, 2:])
