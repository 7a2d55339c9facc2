"""The models that run on the null device, at real shapes, and the work that they are given."""

from dataclasses import dataclass, field, replace

from gpu_worker.distributed.group import Group
from gpu_worker.startup.builder import load_runner
from octavo.bench.presets import QUANTIZED_SHAPES, SHAPES, write_shape
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.driving import Driver, random_prompts
from tests.support.opening import opened
from tests.support.published import deepseek, gemma, glm4_moe, gpt_oss, qwen_hybrid

QWEN, LLAMA = SHAPES["qwen0.6b"], SHAPES["llama8b"]
# Gemma 3's pattern: five layers in six have a window.
WINDOWED = QWEN | {
    "use_sliding_window": True,
    "sliding_window": 1024,
    "num_hidden_layers": 24,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 4,
}
QWEN_MOE = QWEN | {  # Qwen3-30B-A3B
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}

GPT_OSS = gpt_oss.CONFIGS["openai/gpt-oss-20b"] | {"num_hidden_layers": 4, "layer_types": None}
DEEPSEEK = deepseek.V3 | {"num_hidden_layers": 4}  # three dense, and one with experts
GLM = glm4_moe.CONFIGS["zai-org/GLM-4.7"] | {"num_hidden_layers": 5}


def _gemma(name, layers):
    text = gemma.CONFIGS[name]["text_config"]
    return text | {"num_hidden_layers": layers, "layer_types": text["layer_types"][:layers]}


GEMMA = _gemma("google/gemma-4-E2B-it", 10) | {"num_kv_shared_layers": 5}
GEMMA_MOE = _gemma("google/gemma-4-26B-A4B", 6)
HYBRID = qwen_hybrid.CONFIGS["Qwen/Qwen3.5-0.8B"]["text_config"]
HYBRID = HYBRID | {"num_hidden_layers": 4, "layer_types": None}  # three delta nets, then attention


@dataclass(frozen=True)
class Model:
    shape: dict
    draft_shape: dict | None = None
    settings: dict = field(default_factory=dict)

    def load(self, folder):
        """With the flags' defaults, so the pool is measured and every graph is captured."""
        draft = self.draft_shape and str(write_shape(self.draft_shape, folder / "draft"))
        usual = {"device": "cuda", "load_format": "dummy", "kernel_check": "off"}
        settings = WorkerSettings(spec_model=draft, **usual | self.settings)
        return load_runner(str(write_shape(self.shape, folder / "model")), settings, Group.single())


MODELS = {
    "qwen0.6b": Model(QWEN),
    "llama8b": Model(LLAMA),
    "windowed": Model(WINDOWED),
    "moe": Model(QWEN_MOE),
    "gpt-oss": Model(GPT_OSS),
    "glm": Model(GLM),
    "deepseek": Model(DEEPSEEK),
    "gemma-e2b": Model(GEMMA),
    "gemma-moe": Model(GEMMA_MOE),
    "hybrid": Model(HYBRID, settings={"spec_method": "ngram"}),
    "ngram": Model(QWEN, settings={"spec_method": "ngram"}),
    "draft_model": Model(LLAMA, draft_shape=QWEN),
}

_TWO_LAYERS = {"num_hidden_layers": 2}
QUANTIZED = {name: Model(shape | _TWO_LAYERS) for name, shape in QUANTIZED_SHAPES.items()} | {
    "gpt-oss-mxfp4": Model(GPT_OSS | _TWO_LAYERS | {"quantization_config": gpt_oss.QUANTIZATION}),
    "deepseek-fp8": Model(DEEPSEEK | {"quantization_config": deepseek.QUANTIZATION}),
}

STEPS_BETWEEN_WAVES = 3
# Enough tokens for every request to cross into a new block.
GREEDY = Sampling(max_tokens=20)
SAMPLING_OPTIONS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.0, "seed": 1, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"logit_bias": {7: 2.0}, "stop_ids": frozenset({9}), "min_tokens": 5},
    {"logprobs": 20},
    {"logprobs": 0, "prompt_logprobs": 5},
]


@dataclass(frozen=True)
class Workload:
    """Waves of prompt lengths. A wave arrives while those before it are decoding."""

    waves: list[list[int]]
    options: list[dict] = field(default_factory=lambda: [{}])  # the requests take them in turn

    def run(self, engine):
        # The real policy would choose draft counts by the machine's speed.
        drafts = [3, 0, engine.spec.spec_tokens] if engine.spec.spec_tokens else None
        driver, answers = Driver(engine, drafts=drafts), []
        for number, lengths in enumerate(self.waves):
            for _ in range(STEPS_BETWEEN_WAVES if number else 0):
                driver.step()
            for prompt in random_prompts(lengths, 100_000, seed=number):
                options = self.options[len(answers) % len(self.options)]
                answers.append(driver.submit(prompt, replace(GREEDY, **options)))
        driver.finish()
        return answers


WORKLOADS = {
    "one stream": Workload([[32]]),
    "batch of 256": Workload([[32] * 256]),
    "prefill": Workload([[4096] * 4], [{"max_tokens": 1}]),
    "short prompts among streams": Workload([[8] * 3, [40, 17], [8] * 40, [100, 30]]),
    "long prompt among streams": Workload([[100] * 40, [32_000]]),
    "sampling options": Workload([[50] * 7, [300] * 7, [9] * 100], SAMPLING_OPTIONS),
}


def config_of(shape, folder):
    return opened(write_shape(shape, folder), load_format="dummy").config
