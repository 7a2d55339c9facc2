"""The sizes at which one rank will call each kernel for a draft head."""

from collections.abc import Hashable
from dataclasses import replace

from gpu_worker.checkpoint.draft_heads import Eagle3Config, MTPConfig
from gpu_worker.selfcheck.shapes import KernelShapes, LinearShape, NormShape, shapes_of, shard


def with_head(target: KernelShapes, head: MTPConfig | Eagle3Config) -> list[KernelShapes]:
    """The model's shapes and the head's. A multi-token head's layer is one of the model's."""
    hidden = head.decoder.hidden_size
    joined = hidden * (len(head.aux_layers) or 2)
    calls: list[Hashable] = [LinearShape("features", hidden, shard(joined, target.group))]
    if isinstance(head, MTPConfig):
        return [replace(target, calls=(*target.calls, *calls))]
    reduced = replace(head.decoder, vocab_size=head.draft_vocab_size)
    own = shapes_of(
        reduced, target.group, target.dtype, target.block_size, kv_dtype=target.kv_dtype
    )
    qkv = next(each for each in own.of(LinearShape) if each.name == "qkv")
    calls.append(replace(qkv, inputs=2 * hidden, normed=False))
    if head.norm_before_fc:
        calls.append(NormShape(joined))
    return [target, replace(own, vocab_size=target.vocab_size, calls=(*own.calls, *calls))]
