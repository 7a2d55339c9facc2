"""What a draw of features comes to: a model, a worker's flags, calls, and their plain answers."""

import base64
import re
import string
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import NamedTuple

from octavo import LLM, LoRARequest, SamplingParams
from tests.combinations.features import ROUNDING, WEIGHTS, F, layout_of, models_for
from tests.combinations.models import MODELS, Files
from tests.support.vision_checkpoints import picture, saved

TOKENS = 40
CONTEXT = 400
PATTERN = re.compile(r"(%[%m]m[%a-z][%m]){8}")
# These decide what the right answer is. The others may change only how it is reached.
DECISIVE = {*ROUNDING, F.ADAPTERS, F.IMAGES, F.GRAMMARS}
# Two random tokens, % and m: n-grams match everywhere, and any drafter is often right.
_COIN = {"temperature": 8.0, "logit_bias": {5: 100, 77: 100}}


class Call(NamedTuple):
    parts: tuple  # texts and pictures
    params: SamplingParams
    adapted: bool

    @property
    def messages(self):
        content = [each if isinstance(each, str) else _data_url(each) for each in self.parts]
        parts = [
            {"type": "image_url", "image_url": {"url": each}}
            if each.startswith("data:")
            else {"type": "text", "text": each}
            for each in content
        ]
        return [{"role": "user", "content": parts}]


def _data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


@dataclass(frozen=True)
class Case:
    files: Files
    features: frozenset
    model: str
    variant: int  # of the rounding, the packing and the FP8
    draft: str  # a model of any kind

    @classmethod
    def draw(cls, files, features, model=None):
        rng = Random(str(sorted(features)))
        model, variant = model or rng.choice(models_for(features)), rng.randrange(6)
        return cls(files, features, model, variant, rng.choice(list(MODELS)))

    def __contains__(self, feature):
        return feature in self.features

    def without(self, features):
        return replace(self, features=self.features - features)

    @property
    def floats(self):
        return self.files.floats(self.model)

    @property
    def adapter(self):
        return self.files.adapter(self.model)

    @property
    def path(self):
        if F.PACKED in self:
            return self.files.packed(self.model, self._packing)
        return self.files.gguf(self.model) if F.GGUF in self else self.floats

    @property
    def rounds_values(self):
        """Its keys or activations, to 8 bits. FP8 weights are widened instead."""
        fp8_weights = self._rounding == "fp8" if F.ROUNDED in self else "FP8" in self._packing
        integers = F.GGUF in self or (self.features & WEIGHTS and not fp8_weights)
        return F.FP8_KV in self or bool(integers)

    @property
    def _rounding(self):
        return ("int8", "fp8")[self.variant % 2]

    @property
    def _packing(self):
        return ("W4A16", "FP8_DYNAMIC", "NVFP4A16")[self.variant % 3]

    def flags(self, disk=None):
        """The worker's. `disk` is a folder for that tier."""
        by_feature = {
            F.ROUNDED: lambda: {"quantization": self._rounding},
            F.GGUF: lambda: {"tokenizer": str(self.floats)},
            F.FP8_KV: lambda: {"kv_cache_dtype": "fp8" if self.variant else "fp8_e5m2"},
            F.ADAPTERS: lambda: {"enable_lora": True},
            F.IMAGES: lambda: {"language_model_only": False},
            F.NGRAM: lambda: {"spec_method": "ngram"},
            F.DRAFT_MODEL: lambda: {"spec_model": str(self.files.draft(self.draft, self.model))},
            F.MTP: lambda: {"spec_method": "mtp"},
            F.EAGLE3: lambda: {"spec_model": str(self.files.eagle3())},
            F.HOST: lambda: {"kv_offloading_size": 0.125},
            F.DISK: lambda: {"kv_disk_path": str(disk), "kv_disk_size": 0.25},
        }
        flags = {"device": "cpu", "kernel_check": "off", "language_model_only": True}
        blocks = 384 if MODELS[self.model].kind == F.RECURRENT else 128  # with room for snapshots
        flags |= {"max_model_len": CONTEXT, "num_gpu_blocks_override": blocks, "spec_tokens": 3}
        for feature in sorted(self.features & by_feature.keys()):
            flags |= by_feature[feature]()
        return flags

    def layout(self):
        return layout_of(self.features) | {"enable_expert_parallel": F.EXPERT in self}

    @property
    def featured(self):
        """Calls that use all that was drawn: by a coin, greedy, and sampled with penalties."""
        penalised = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3}
        samplings = _COIN, {"temperature": 0.0}, penalised
        return [self._call(seed, **sampling) for seed, sampling in enumerate(samplings)]

    @property
    def twins(self):
        """The first featured call without its adapter, and with another picture of one size."""
        first = self.featured[0]
        other = first._replace(parts=(picture(44, 36, seed=9), *first.parts[1:]))
        found = {F.ADAPTERS: first._replace(adapted=False), F.IMAGES: other}
        return [call for feature, call in found.items() if feature in self]

    @property
    def calls(self):
        """The last is a bystander with no adapter, image or grammar, which outlasts the others."""
        bystander = self.without(DECISIVE)._call(3, max_tokens=2 * TOKENS, temperature=1.0)
        return [*self.featured, *self.twins, bystander]

    def _call(self, seed, **sampling):
        rng = Random(seed)
        texts = ["".join(rng.choices(string.ascii_lowercase, k=k)) for k in (30, 90 + 7 * seed)]
        parts = ["".join(texts)]
        if F.IMAGES in self:
            parts = [picture(44, 36, seed), texts[0], picture(20, 50, seed), texts[1]]
        settings = {"regex": PATTERN.pattern} if F.GRAMMARS in self else {"ignore_eos": True}
        settings |= {"max_tokens": TOKENS, "seed": seed, "logprobs": 5} | sampling
        return Call(tuple(parts), SamplingParams(**settings), F.ADAPTERS in self)

    def plain(self):
        """Cases that have one plain run are equal here."""
        variant = self.variant if self.features & ROUNDING else 0
        return Case(self.files, self.features & DECISIVE, self.model, variant, "")

    def plain_run(self):
        """A result for each call: alone, on one rank, a step at a time, with nothing cached."""
        return _plain_run(self.plain())

    def plain_llm(self, on_ranks=False, **flags):
        flags |= {"max_num_seqs": 1, "max_plan_steps": 1, "enable_prefix_caching": False}
        if on_ranks:
            flags |= self.layout() | {"rank_timeout": 60}
            flags["max_num_seqs"] = flags["data_parallel_attention_size"]
        return LLM(self.path, **self.plain().flags(), **flags)

    def run_alone(self, **options):
        with self.plain_llm(**options) as llm:
            adapter = LoRARequest("tuned", 1, str(self.adapter)) if F.ADAPTERS in self else None
            return [
                llm.chat(
                    call.messages,
                    call.params,
                    lora_request=adapter if call.adapted else None,
                    use_tqdm=False,
                )[0]
                for call in self.calls
            ]


_plain_run = cache(Case.run_alone)
