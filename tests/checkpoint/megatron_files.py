"""What the ranks of a Megatron job hold of a model, and its `mp_rank_*` folders, made with NumPy alone."""

from itertools import product
from pathlib import Path

import numpy as np

from tests.checkpoint import small_models
from tests.checkpoint.containers.archives import Made, torch_save
from tests.checkpoint.files import put
from tests.checkpoint.small_models import HEADS, KV_HEADS

STEP = "iter_0000007"


def layer_on_rank(weights, config, layer, tp=(0, 1), ep=(0, 1)):
    """By the names inside a layer. `tp` and `ep` are each a rank and a size."""

    def own(name):
        return weights.get(f"model.layers.{layer}.{name}")

    def cut(array, dim=0):
        return np.split(array, tp[1], dim)[tp[0]]

    held = {"input_layernorm.weight": own("input_layernorm.weight")}
    held["pre_mlp_layernorm.weight"] = own("post_attention_layernorm.weight")
    held["self_attention.linear_proj.weight"] = cut(own("self_attn.o_proj.weight"), 1)
    held |= {f"self_attention.{part}_layernorm.weight": own(f"self_attn.{part}_norm.weight") for part in "qk"}
    for member in ("weight", "bias") if own("self_attn.q_proj.bias") is not None else ("weight",):
        groups = zip(*(np.split(own(f"self_attn.{part}_proj.{member}"), KV_HEADS) for part in "qkv"), strict=True)
        held[f"self_attention.linear_qkv.{member}"] = cut(np.concatenate([rows for group in groups for rows in group]))

    mixture, gate, up, down = small_models.expert_names(config)
    mlps = {"mlp": "mlp"}
    if experts := small_models.experts_of(config, layer):
        held["mlp.router.weight"] = own(f"{mixture}.gate.weight")
        local = enumerate(np.split(np.arange(experts), ep[1])[ep[0]])
        mlps = {f"mlp.experts.local_experts.{number}": f"{mixture}.experts.{expert}" for number, expert in local}
    for name, mlp in mlps.items():
        held[f"{name}.linear_fc1.weight"] = np.concatenate([cut(own(f"{mlp}.{half}.weight")) for half in (gate, up)])
        held[f"{name}.linear_fc2.weight"] = cut(own(f"{mlp}.{down}.weight"), 1)
    return {name: np.ascontiguousarray(array) for name, array in held.items() if array is not None}


def stage_on_rank(weights, config, stage, tp=(0, 1), ep=(0, 1)):
    """`stage` counts virtual stages too. The vocabulary is padded to 16."""

    def vocabulary(name):
        return np.split(small_models.padded(weights[name], 16), tp[1])[tp[0]].copy()

    held = {"embedding.word_embeddings.weight": vocabulary("model.embed_tokens.weight")} if stage[0] == 0 else {}
    for number, layer in enumerate(np.split(np.arange(config["num_hidden_layers"]), stage[1])[stage[0]]):
        tensors = layer_on_rank(weights, config, layer, tp, ep)
        held |= {f"decoder.layers.{number}.{name}": array for name, array in tensors.items()}
    if stage[0] == stage[1] - 1:
        held["decoder.final_layernorm.weight"] = weights["model.norm.weight"]
        if "lm_head.weight" in weights or stage[1] > 1:
            head = "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
            held["output_layer.weight"] = vocabulary(head)
    return held


def flat(arrays):
    """Each starts at a multiple of 64 elements. The gaps have whatever was in memory."""
    return np.concatenate([np.pad(array.ravel(), (0, -array.size % 64), constant_values=-5) for array in arrays])


def save(root, weights, config, tp=1, pp=1, ep=1, vpp=1, states=None, order=reversed, **arguments):
    """`states` has, for each kind, tensors like the weights. `order` arranges a rank's parameters in its buffers."""
    sizes = {"tensor": tp, "pipeline": pp, "expert": ep}
    settings = {f"{axis}_model_parallel_size": size for axis, size in sizes.items()}
    settings |= {"num_attention_heads": HEADS, "num_query_groups": KV_HEADS, "group_query_attention": True}
    settings |= {"swiglu": True, "untie_embeddings_and_output_weights": "lm_head.weight" in weights, **arguments}
    put(Path(root, "latest_checkpointed_iteration.txt"), "7\n")
    for tp_rank, stage, ep_rank in product(range(tp), range(pp), range(ep)):
        places = "".join(f"_{rank:03}" for rank, size in ((stage, pp), (ep_rank, ep)) if size > 1)
        folder = Path(root, STEP, f"mp_rank_{tp_rank:02}{places}")
        chunks = [((stage + chunk * pp, pp * vpp), (tp_rank, tp), (ep_rank, ep)) for chunk in range(vpp)]
        tree = {"args": Made("argparse.Namespace", state=settings), "iteration": 7}
        for number, chunk in enumerate(chunks):
            tree[f"model{number if vpp > 1 else ''}"] = stage_on_rank(weights, config, *chunk)
        if states:
            groups = [{"lr": 0.5, "step": 7, "wd_mult": factor, "is_expert_parallel": False} for factor in (1.0, 0.0)]
            tree["optimizer"] = {"optimizer": {"param_groups": groups}}
            own = {kind: list(stage_on_rank(table, config, *chunks[0]).values()) for kind, table in states.items()}
            buffers = {kind: flat(order(arrays)) for kind, arrays in own.items()}
            put(folder / "distrib_optim.pt", torch_save({0: {"float32": buffers}}))
        put(folder / "model_optim_rng.pt", torch_save(tree))
    return root
