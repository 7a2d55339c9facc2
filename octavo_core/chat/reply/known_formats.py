"""The formats that a flag can name, and those that a template only hints at.

Most models need none of these: their format is worked out from their own files. A name of vLLM's
that is missing here stands for a model whose chat template shows its format in full.
"""

from dataclasses import replace

from octavo_core.chat.reply.format import CallSyntax, KeyedArguments, ReasoningFormat, ReplyFormat
from octavo_core.chat.reply.pattern import ID, INDEX, KEY, NAME, Pattern


def _tagged(head: Pattern, tail: Pattern, keyed: KeyedArguments | None = None) -> CallSyntax:
    return CallSyntax(head, f"{tail}\n{head}", tail, keyed)


def _section(
    opener: str, head: Pattern, tail: Pattern, closer: str, keyed: KeyedArguments | None = None
) -> CallSyntax:
    return CallSyntax(opener + head, tail + head, tail + closer, keyed)


def _json_list(opener: str, closer: str = "") -> CallSyntax:
    return CallSyntax(f"{opener}[{_OBJECT}", f"}}, {_OBJECT}", f"}}]{closer}")


def _python_list(opener: str = "", closer: str = "") -> CallSyntax:
    arguments = KeyedArguments(key=f"{KEY}=", separator=", ", quote='"')
    return CallSyntax(f"{opener}[{NAME}(", f"), {NAME}(", f")]{closer}", arguments)


def _braces(opener: str, closer: str, quote: str) -> CallSyntax:
    keyed = KeyedArguments(
        key=f"{KEY}:", separator=",", quote=quote, escapes=False, sorted_keys=True
    )
    return _section("", f"{opener}call:{NAME}{{", f"}}{closer}", "", keyed)


def _calls(*syntaxes: CallSyntax) -> ReplyFormat:
    return ReplyFormat(calls=syntaxes)


def _between(opening: str, closing: str) -> ReasoningFormat:
    return ReasoningFormat((opening,), (closing,))


_OBJECT = f'{{"name": "{NAME}", "arguments": '
_LLAMA_OBJECT = _OBJECT.replace("arguments", "parameters")
_PARAMETERS = KeyedArguments(key=f"\n<parameter={KEY}>\n", end="\n</parameter>")
_KEYS_AND_VALUES = KeyedArguments(
    key=f"\n<arg_key>{KEY}</arg_key>\n<arg_value>", end="</arg_value>"
)

HERMES = _calls(_tagged(f"<tool_call>\n{_OBJECT}", "}\n</tool_call>"))
LLAMA3_JSON = _calls(
    *(
        CallSyntax(tag + _LLAMA_OBJECT, f"}}; {_LLAMA_OBJECT}", "}")
        for tag in ("", "<|python_tag|>")
    )
)
MISTRAL = _calls(
    _json_list("[TOOL_CALLS] "),
    *(
        _section("", f"[TOOL_CALLS]{NAME}{infix}", "", "")
        for infix in ("[ARGS]", f"[CALL_ID]{ID}[ARGS]", "")
    ),
)
GRANITE = _calls(*map(_json_list, ("<|tool_call|>", "<tool_call>", "")))
# What a grammar makes a model write when its own format cannot be read.
PLAIN_JSON = _calls(_json_list(""))
QWEN3_CODER = _calls(
    _tagged(f"<tool_call>\n<function={NAME}>", "\n</function>\n</tool_call>", _PARAMETERS)
)
GLM = _calls(_tagged(f"<tool_call>{NAME}", "\n</tool_call>", _KEYS_AND_VALUES))
LFM2 = _calls(_python_list("<|tool_call_start|>", "<|tool_call_end|>"))
PHI4_MINI = _calls(_json_list("<|tool_call|>", "<|/tool_call|>"), _json_list("functools"))
KIMI_K2 = _calls(
    _section(
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    )
)
# gpt-oss's template puts the recipient before the channel. The model also puts it after.
HARMONY = ReplyFormat(
    reasoning=ReasoningFormat(
        ("<|channel|>analysis<|message|>",), ("<|end|><|start|>assistant",), is_message=True
    ),
    calls=tuple(
        CallSyntax(f"{header}{content_type}<|message|>", None, "")
        for header in (
            f"<|channel|>commentary to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
        )
        for content_type in (" <|constrain|>json", " json", "")
    ),
    openings=tuple(
        f"<|channel|>{channel}<|message|>"
        for channel in ("final", "final <|constrain|>json", "commentary")
    ),
    endings=("<|end|>",),
    separators=("<|end|><|start|>assistant",),
)

# A model whose calls begin like one of these also writes the rest, which its template leaves out.
FAMILIES = (LLAMA3_JSON, MISTRAL, HARMONY)
# For a template that describes its calls in the prompt but cannot render one. The first whose
# markers all stand in the prompt, or are all tokens, is taken.
HINTED_CALLS = (QWEN3_CODER, GLM, HERMES, PHI4_MINI, GRANITE, MISTRAL, LFM2, KIMI_K2)

TOOL_CALL_FORMATS = {
    **dict.fromkeys(("hermes", "granite4", "ernie45"), HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA3_JSON),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "mimo", "step3p5"), QWEN3_CODER),
    **dict.fromkeys(("glm45", "glm47", "poolside_v1"), GLM),
    **dict.fromkeys(("jamba", "hunyuan_a13b"), _calls(_json_list("<tool_calls>", "</tool_calls>"))),
    "mistral": MISTRAL,
    "granite": GRANITE,
    "granite-20b-fc": _calls(_tagged(f"<function_call> {_OBJECT}", "}")),
    "internlm": _calls(_tagged(f"<|action_start|><|plugin|>\n{_LLAMA_OBJECT}", "}<|action_end|>")),
    "longcat": _calls(_tagged(f"<longcat_tool_call>\n{_OBJECT}", "}\n</longcat_tool_call>")),
    "phi4_mini_json": PHI4_MINI,
    "xlam": PLAIN_JSON,
    "pythonic": _calls(_python_list()),
    "llama4_pythonic": _calls(_python_list(), _python_list("<|python_start|>", "<|python_end|>")),
    "lfm2": LFM2,
    "gemma4": _calls(_braces("<|tool_call>", "<tool_call|>", '<|"|>')),
    "functiongemma": _calls(_braces("<start_function_call>", "<end_function_call>", "<escape>")),
    "kimi_k2": KIMI_K2,
    "openai": HARMONY,
}

THINK = _between("<think>", "</think>")
_THINK_AND_RESPOND = replace(THINK, answer=("<response>", "</response>"))
_THINK_AND_ANSWER = replace(THINK, answer=("<answer>", "</answer>"))
_MISTRAL_THINK = _between("[THINK]", "[/THINK]")
_SEED_THINK = _between("<seed:think>", "</seed:think>")
_GEMMA_THOUGHT = _between("<|channel>thought\n", "<channel|>")
# For a template that cannot render reasoning, chosen as `HINTED_CALLS` are.
HINTED_REASONING = (
    *(_THINK_AND_RESPOND, _THINK_AND_ANSWER, THINK, _MISTRAL_THINK, _SEED_THINK, _GEMMA_THOUGHT),
    _between("<|inner_prefix|>", "<|inner_suffix|>"),
    _between("◁think▷", "◁/think▷"),
)

# Every other name means `THINK`, unless the template shows other markers.
REASONING_FORMATS = {
    **dict.fromkeys(
        ("cohere_command3", "cohere_command4"), _between("<|START_THINKING|>", "<|END_THINKING|>")
    ),
    "ernie45": _THINK_AND_RESPOND,
    "gemma4": _GEMMA_THOUGHT,
    "granite": _between("Here is my thought process:", "Here is my response:"),
    "hunyuan_a13b": _THINK_AND_ANSWER,
    "mistral": _MISTRAL_THINK,
    "seed_oss": _SEED_THINK,
}
