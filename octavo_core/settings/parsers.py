"""The values of `--tool-call-parser` and `--reasoning-parser`, which are vLLM's.

`chat.reply.known_formats` says what each means.
"""

from typing import NamedTuple

TOOL_CALL_PARSERS = (
    *("auto", "hermes", "llama3_json", "mistral", "granite"),
    *("apertus", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31"),
    *("deepseek_v32", "deepseek_v4", "ernie45", "functiongemma", "gemma4", "gigachat3", "glm45"),
    *("glm47", "granite-20b-fc", "granite4", "hunyuan_a13b", "hy_v3", "inkling", "internlm"),
    *("jamba", "kimi_k2", "kimi_k3", "lfm2", "llama4_json", "llama4_pythonic", "longcat", "mimo"),
    *("minicpm5", "minimax", "minimax_m2", "minimax_m3", "olmo3", "openai", "phi4_mini_json"),
    *("poolside_v1", "pythonic", "qwen3_coder", "qwen3_xml", "seed_oss", "solar_open2", "step3"),
    *("step3p5", "xlam"),
)
REASONING_PARSERS = (
    *("auto", "cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3", "deepseek_v4"),
    *("ernie45", "gemma4", "glm45", "glm47", "granite", "holo2", "hunyuan_a13b", "hy_v3"),
    *("inkling", "kimi_k2", "kimi_k3", "mimo", "minimax_m2", "minimax_m2_append_think"),
    *("minimax_m3", "mistral", "nemotron_v3", "olmo3", "openai_gptoss", "poolside_v1", "qwen3"),
    *("seed_oss", "solar_open2", "step3", "step3p5"),
)


class Parsers(NamedTuple):
    tool_call: str = "auto"
    reasoning: str = "auto"


AUTO_PARSERS = Parsers()
