"""Every shipped model type, at the sizes of its default configuration, against transformers' own plan.

Run this file to write the manual's list of the types that pass.
"""

import json
import re
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from layoutmath import LayoutError
from layoutmath.checkpoint import RuleLayouts
from layoutmath.checkpoint.sharding.language.documents import model_types

PAGE = Path(__file__).parents[2] / "docs" / "model-types.md"
LISTED = re.compile(r"(?<=<!-- types -->\n).*(?=<!-- end -->)", re.DOTALL)
CLASSES = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MOST_EXPERTS = 6  # more take only time
# What some default configurations lack.
SETTINGS = {
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
# transformers saves its convolution as equal thirds, under the names of three parts that are not equal.
SAVED_WRONGLY = {"olmo_hybrid"}


def described(config, name):
    """The shapes by the names that a model has in memory, and by those that it is saved under."""
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        model = getattr(transformers, name)(config)
        states = model.state_dict(), revert_weight_conversion(model, model.state_dict())
    return [{name: tuple(tensor.shape) for name, tensor in state.items()} for state in states]


def split(config, shapes):
    return RuleLayouts("tp=2", shapes, "bfloat16", model=json.loads(config.to_json_string())).layouts


def check(kind):
    config = transformers.CONFIG_MAPPING[kind](**SETTINGS.get(kind, {}))
    text = config.get_text_config()
    for key in ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"):
        if (vars(text).get(key) or 0) > MOST_EXPERTS:
            setattr(text, key, MOST_EXPERTS)
    in_memory, saved = described(config, CLASSES[kind])
    if kind in SAVED_WRONGLY:
        with pytest.raises(LayoutError, match="its shape should be"):
            split(config, saved)
    elif saved != in_memory:
        assert split(config, saved).keys() == saved.keys()
    layouts = split(config, in_memory)
    assert any(any(layout.dims) for layout in layouts.values())
    for pattern, style in (text.base_model_tp_plan or {}).items():
        if style in ("colwise", "rowwise"):
            planned = re.compile(r"(?:^|model\.)" + pattern.replace("*", r"\d+") + r"\.weight$")
            for name in (name for name in in_memory if planned.search(name) and "vision" not in name):
                check_halves(name, in_memory[name], layouts[name], dim=int(style == "rowwise"))


def check_halves(name, shape, layout, dim):
    expected = [[(length // 2 if at == dim else 0, length)] for at, length in enumerate(shape)]
    assert list(layout.runs(shape, 1)) == expected, name


@pytest.mark.parametrize("kind", model_types())
def test_a_type_is_split_as_transformers_plans(kind):
    check(kind)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_task_heads_are_whole_on_the_last_stage(head):
    config = transformers.Qwen3Config(num_hidden_layers=2)
    shapes, _ = described(config, f"Qwen3For{head}")
    layouts = RuleLayouts("pp=2,tp=2", shapes, "float32", model=config.to_dict()).layouts
    last = layouts[next(reversed(shapes))]
    assert (list(last.mesh.ranks), any(last.dims)) == ([2, 3], False)


def listing(kinds):
    rows = {}
    for kind in kinds:
        rows.setdefault(model_types()[kind].rules, []).append(f"`{kind}`")
    return "".join(
        textwrap.fill(f"- **{rules}**: {', '.join(own)}", 120, subsequent_indent="  ") + "\n"
        for rules, own in rows.items()
    )


def test_the_manual_lists_the_types():
    assert LISTED.search(PAGE.read_text())[0] == listing(model_types()), f"run {Path(__file__).name} to list them again"


if __name__ == "__main__":
    for kind in model_types():
        check(kind)
    PAGE.write_text(LISTED.sub(listing(model_types()), PAGE.read_text()))
