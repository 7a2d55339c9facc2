"""Which heads, layers, columns and experts fall to each rank.

Ranks add up their partial results, and a sum does not care whether its terms cost the same. So
nothing needs to divide evenly: shares simply differ by one.
"""

from dataclasses import dataclass

from gpu_worker.checkpoint.config import AttentionConfig, DecoderConfig, DeltaNetConfig, ModelConfig
from octavo_core.errors import StartupError


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive runs that cover `range(total)`. The longer ones come first."""
    length, longer = divmod(total, parts)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


@dataclass(frozen=True)
class Heads:
    """A rank's query heads, and the KV heads that they read."""

    query: range
    kv: range


def share_heads(heads: int, kv_heads: int, ranks: int, rank: int) -> Heads:
    readers = heads // kv_heads  # query heads for each KV head
    if ranks <= kv_heads:
        kv = share(kv_heads, ranks, rank)
        return Heads(range(kv.start * readers, kv.stop * readers), kv)
    # Ranks outnumber KV heads, so several hold a copy of each one and split its readers.
    kv_head = next(head for head in range(kv_heads) if rank in share(ranks, kv_heads, head))
    holders = share(ranks, kv_heads, kv_head)
    mine, first = share(readers, len(holders), holders.index(rank)), kv_head * readers
    return Heads(range(first + mine.start, first + mine.stop), range(kv_head, kv_head + 1))


def stage_layers(config: DecoderConfig, stages: int, stage: int) -> range:
    """Even shares, unless the last stage must take more to hold all layers that share KV."""
    even = share(config.layers, stages, stages - 1).start
    if (latest := _latest_boundary(config)) >= even:
        return share(config.layers, stages, stage)
    return range(latest, config.layers) if stage == stages - 1 else share(latest, stages - 1, stage)


def _latest_boundary(config: DecoderConfig) -> int:
    """The last layer at which a stage may begin: the first whose KV another layer reads."""
    sources = [mixer.kv_source for mixer in config.mixers if isinstance(mixer, AttentionConfig)]
    return min((source for source in sources if source is not None), default=config.layers - 1)


def check_layout(
    config: ModelConfig, tp_size: int, pp_size: int, expert_parallel: bool, dp_size: int = 1
) -> None:
    """Refuse a layout that would leave some rank with nothing to hold."""
    name = config.model_type
    if not isinstance(config, DecoderConfig):
        if tp_size * pp_size * dp_size > 1 or expert_parallel:
            raise StartupError(
                f"{name} runs through transformers' code, which Octavo does not split across "
                f"ranks; use --data-parallel-size in place of "
                f"tensor, pipeline, expert or attention flags."
            )
        return
    if expert_parallel and config.experts is None:
        raise StartupError(f"{name} has no experts; drop --enable-expert-parallel.")
    if dp_size > 1:
        _check_attention_ranks(config, dp_size, tp_size if expert_parallel else 1)
    what, most = _narrowest_split(config, expert_parallel)
    if tp_size > most:
        raise StartupError(
            f"This model has {most} {what}, so --tensor-parallel-size can be 1 to {most}, "
            f"not {tp_size}."
        )
    if pp_size > config.layers:
        raise StartupError(
            f"This model has {config.layers} layers, so --pipeline-parallel-size can be 1 to "
            f"{config.layers}, not {pp_size}."
        )
    if pp_size > (stages := _latest_boundary(config) + 1):
        raise StartupError(
            f"This model's last {config.layers - stages + 1} layers share their KV and so one "
            f"stage, so --pipeline-parallel-size can be 1 to {stages}, not {pp_size}."
        )


def _narrowest_split(config: DecoderConfig, expert_parallel: bool) -> tuple[str, int]:
    """Of all that a tensor group shares out, what there is least of, and how much."""
    columns = min(mlp.intermediate_size for mlp in config.mlps)
    limits = {"attention heads": config.heads, "MLP columns": columns}
    if config.per_layer_embedding_size:
        limits["columns in a per-layer embedding"] = config.per_layer_embedding_size
    if nets := [mixer for mixer in config.mixers if isinstance(mixer, DeltaNetConfig)]:
        limits["value heads in a delta net"] = min(net.value_heads for net in nets)
    if config.experts and expert_parallel:
        limits["experts"] = config.experts.count
    elif config.experts:
        limits["columns in an expert"] = config.experts.intermediate_size
    if config.experts and config.experts.shared:
        limits["columns in its shared expert"] = config.experts.shared.intermediate_size
    return min(limits.items(), key=lambda limit: limit[1])


def _check_attention_ranks(config: DecoderConfig, dp_size: int, holders_in_each: int) -> None:
    if config.experts is None:
        raise StartupError(
            f"{config.model_type} has no experts for attention ranks to share; use "
            f"--data-parallel-size in place of --data-parallel-attention-size."
        )
    if dp_size * holders_in_each > (count := config.experts.count):
        raise StartupError(
            f"This model has {count} experts, too few for the {dp_size * holders_in_each} ranks "
            f"that would hold some each; lower --data-parallel-attention-size."
        )
