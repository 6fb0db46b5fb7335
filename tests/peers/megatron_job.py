"""Run megatron-core on CPU ranks: `python megatron_job.py JOBS.json`. Ranks are forked, so it is imported once.

A job builds the `GPTModel` of a `config.json`, loads a checkpoint into it, and leaves its logits and its own save.
"""

import json
import multiprocessing
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, optimizer, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies import torch as torch_strategy
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils


class FusedAdam(torch.optim.AdamW):
    """Stands in for the GPU's, which counts its steps in each group and not for each parameter."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(params, lr, betas, eps, weight_decay)

    def __setstate__(self, state):
        torch.optim.Optimizer.__setstate__(self, state)

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["step"] = torch.tensor(float(group["step"]))
            group |= {key: value for key, value in self.defaults.items() if key not in group}
            group["step"] += 1
        super().step()
        for state in self.state.values():
            del state["step"]


def stand_in_for_the_gpu():
    """Nothing that decides a checkpoint's keys, offsets or bytes is replaced."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda: None
    torch.cuda.Stream = torch.cuda.current_stream = lambda **_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    tracker = SimpleNamespace(fork=lambda *_: nullcontext())  # of the seeds of dropout, which is off
    tensor_parallel.random._CUDA_RNG_STATE_TRACKER = tracker
    tensor_parallel.random._CUDA_RNG_STATE_TRACKER_INITIALIZED = True
    for name in ("empty", "zeros", "tensor"):
        setattr(torch, name, partial(on_the_cpu, getattr(torch, name)))
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to: type_of(tensor, *to) if to else type_of(tensor).replace(".", ".cuda.")
    metadata_of = torch_strategy.ShardMetadata
    torch_strategy.ShardMetadata = lambda offsets, sizes, place: metadata_of(
        offsets, sizes, place.replace("cuda", "cpu")
    )
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    moe_utils.te_general_gemm = None
    optimizer.Adam = optimizer.distrib_optimizer.Adam = FusedAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = optimizer.distrib_optimizer.USING_APEX_OPTIMIZER = True


def on_the_cpu(make, *arguments, **options):
    return make(*arguments, **(options | {"device": "cpu"} if options.get("device") == "cuda" else options))


def mixture_of(config):
    if not (experts := config.get("num_local_experts") or config.get("num_experts")):
        return {}
    dense = config.get("mlp_only_layers")
    return {
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": config.get("moe_intermediate_size", config["intermediate_size"]),
        "moe_router_topk": config["num_experts_per_tok"],
        "moe_router_pre_softmax": not config.get("norm_topk_prob", True),
        "moe_router_load_balancing_type": "none",
        "moe_layer_freq": [int(layer not in dense) for layer in range(config["num_hidden_layers"])] if dense else 1,
        "moe_shared_expert_intermediate_size": config.get("shared_expert_intermediate_size"),
        "moe_shared_expert_gate": "shared_expert_intermediate_size" in config,
    }


def build(config, tp, ep):
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep)
    kind = config["model_type"]
    settings = TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=config["num_key_value_heads"],
        kv_channels=config.get("head_dim"),
        ffn_hidden_size=config["intermediate_size"],
        add_qkv_bias=kind.startswith("qwen2"),
        qk_layernorm=kind.startswith("qwen3"),
        layernorm_epsilon=config["rms_norm_eps"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
        tensor_model_parallel_size=tp,
        expert_model_parallel_size=ep,
        **mixture_of(config),
    )
    return GPTModel(
        settings,
        get_gpt_decoder_block_spec(settings, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=config["vocab_size"] + -config["vocab_size"] % (8 * tp),
        max_sequence_length=64,
        parallel_output=False,
        share_embeddings_and_output_weights=config["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_base=config.get("rope_parameters", config)["rope_theta"],
    )


def logits_of(model, tokens):
    future = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(tokens.shape[1])[None], future)


def run(name, tokens, tp=1, ep=1, saves=()):
    """With `saves`, which are sharding types, the optimizer resumes too, and takes a step before it is saved."""
    config, tokens = json.loads(Path(name, "megatron/config.json").read_text()), torch.tensor([tokens])
    step = Path(name, "megatron/latest_checkpointed_iteration.txt").read_text()
    folder = str(Path(name, "megatron", f"iter_{step:0>7}" if step.isdigit() else step))
    model, metadata = build(config, tp, ep), dist_checkpointing.load_content_metadata(folder)
    if saves:
        wrapped = DistributedDataParallel(
            model.config, DistributedDataParallelConfig(use_distributed_optimizer=True), model
        )
        adam = optimizer.get_megatron_optimizer(
            optimizer.OptimizerConfig(lr=1.0, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=True), [wrapped]
        )

    def state_of(kind, is_loading=False):
        own = metadata | {"distrib_optim_sharding_type": kind}
        state = {"model": model.sharded_state_dict(metadata=dict(own))}
        return state | ({"optimizer": adam.sharded_state_dict(state, is_loading, metadata=own)} if kind else {})

    loaded = dist_checkpointing.load(state_of(metadata.get("distrib_optim_sharding_type"), True), folder)
    model.load_state_dict(loaded["model"])
    if saves:
        with torch.no_grad():
            adam.load_state_dict(loaded["optimizer"])
    logits = logits_of(model, tokens)[0, :, : config["vocab_size"]]
    if dist.get_rank() == 0:
        torch.save(logits.detach(), Path(name, "logits.pt"))
    if saves:
        torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:]).backward()
        wrapped.finish_grad_sync()
        adam.step()
    for kind in saves or [None]:
        (saved := Path(name, kind or "saved")).mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state_of(kind), str(saved))


def rank_main(rank, ranks, job):
    meeting = Path(job["name"], "meeting").absolute()
    dist.init_process_group("gloo", f"file://{meeting}", world_size=ranks, rank=rank)
    stand_in_for_the_gpu()
    run(**job)
    dist.barrier()


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        ranks = job.pop("ranks")
        torch.multiprocessing.start_processes(rank_main, (ranks, job), ranks, start_method="fork")
