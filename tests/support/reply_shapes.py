"""Fake models, one for each shape of reply: a small chat template and a tokenizer of bytes.

The templates are written for these tests, with markers of their own, so that nothing here can be
read by knowing a real model. Only the channels use real ones, since Octavo adds to those.
"""

import json
import random
from functools import cache
from itertools import pairwise

import tokenizers

from octavo_core.api.call import Chat
from octavo_core.api.events import Content, Reasoning, ToolCall, join_events
from octavo_core.chat.processor import ChatProcessor
from octavo_core.chat.reply.detect import reply_format_of
from octavo_core.chat.reply.pattern import MARKER
from octavo_core.settings.parsers import AUTO_PARSERS
from octavo_core.text.tokenizer import Tokenizer

EOS = "<stop>"
QUESTION = [{"role": "user", "content": "Well?"}]

_MACROS = """
{%- macro plain(v) %}{{ v if v is string else v | tojson }}{% endmacro -%}
{%- macro braces(v) %}{% if v is string %}<q>{{ v }}<q>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ braces(x) }}
{{- ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ braces(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro -%}
{%- macro tree(v) %}{% if v is mapping %}
{%- for k, x in v.items() %}<ns><{{ k }}>{{ tree(x) }}<ns></{{ k }}>{% endfor %}
{%- elif v is sequence and v is not string %}
{%- for x in v %}<ns><li>{{ tree(x) }}<ns></li>{% endfor %}
{%- else %}{{ plain(v) }}{% endif %}{% endmacro -%}
"""
_THOUGHT = "{% if m.reasoning %}<hm>\n{{ m.reasoning }}\n</hm>\n\n{% endif %}{{ m.content }}"
_ARGUMENTS = "{% for k, v in c.arguments.items() %}"


def template(calls, text=_THOUGHT, prompt="", before="", between="", after=""):
    """`calls` renders one call, `c`, and `text` what comes before them in the message `m`."""
    return (
        _MACROS
        + "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + "<turn>{{ m.role }}{% if m.role != 'assistant' %}: {{ m.content }}{% else %}"
        + text.replace("\n", "{{ '\\n' }}")
        + "".join(
            (
                "{% for call in m.tool_calls %}{% set c = call.function %}",
                f"{{% if loop.first %}}{before}{{% else %}}{between}{{% endif %}}",
                f"{calls}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}",
            )
        ).replace("\n", "{{ '\\n' }}")
        + f"{{% endif %}}{EOS}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}<turn>assistant{prompt}{{% endif %}}"
    )


SHAPES = {
    "json": template("<use>\n{{ c | tojson }}\n</use>", between="\n"),
    "json list": template(
        '{"n": "{{ loop.index0 }}", "fn": "{{ c.name }}", "with": {{ c.arguments | tojson }}}',
        text="{{ '<hm>' ~ m.reasoning ~ '</hm>' }}{% if m.content %}<say>{{ m.content }}</say>"
        "{% endif %}",
        prompt="<hm>",
        before="<act>[",
        between=", ",
        after="]</act>",
    ),
    "bare json": template("{{ c | tojson }}", between="\n"),
    "name as key": template(
        "{{ {c.name: c.arguments} | tojson }}", before="<do>[", between=", ", after="]</do>"
    ),
    "sections": template(
        "<one>fn.{{ c.name }}:{{ loop.index0 }}<sep>{{ c.arguments | tojson }}</one>",
        before="<all>",
        after="</all>",
    ),
    "parameters": template(
        "<use>\n<fn={{ c.name }}>\n" + _ARGUMENTS + "<p={{ k }}>\n{{ plain(v) }}\n</p>\n"
        "{% endfor %}</fn>\n</use>",
        between="\n",
    ),
    "keys and values": template(
        "<use>{{ c.name }}" + _ARGUMENTS + "<k>{{ k }}</k><v>{{ v }}</v>{% endfor %}</use>",
        text="\n<hm>{{ m.reasoning }}</hm>{{ m.content }}",
    ),
    "typed": template(
        '<run fn="{{ c.name }}">' + _ARGUMENTS + '<arg key="{{ k }}" text="'
        "{{ 'yes' if v is string else 'no' }}\">{{ plain(v) }}</arg>{% endfor %}</run>",
        before="<runs>",
        after="</runs>",
    ),
    "wrapped": template(
        '<run fn="{{ c.name }}">' + _ARGUMENTS + '<arg key="{{ k }}">'
        "{{ '<![RAW[' ~ v ~ ']]>' if v is string and '<' in v else plain(v) }}</arg>"
        "{% endfor %}</run>"
    ),
    "tree": template('<ns><run fn="{{ c.name }}">{{ tree(c.arguments) }}<ns></run>'),
    "braces": template("<use>call:{{ c.name }}{{ braces(c.arguments) }}</use>"),
    "python": template(
        "{{ c.name }}(" + _ARGUMENTS + "{{ k }}={{ v | tojson if v is string else v }}"
        "{{ ', ' if not loop.last }}{% endfor %})",
        before="<py>[",
        between=", ",
        after="]</py>",
    ),
    "bare python": template(
        "{{ c.name }}("
        + _ARGUMENTS
        + '{{ k }}={{ "\'" ~ v ~ "\'" if v is string else v | tojson }}'
        "{{ ', ' if not loop.last }}{% endfor %})",
        before="[",
        between=", ",
        after="]",
    ),
    "channels": template(
        " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}",
        text="{% if m.reasoning %}<|channel|>analysis<|message|>{{ m.reasoning }}<|end|><|start|>"
        "assistant{% endif %}{% if m.content %}<|channel|>final<|message|>{{ m.content }}"
        "{% if m.tool_calls %}<|end|><|start|>assistant{% endif %}{% endif %}",
        between="<|end|><|start|>assistant",
    ).replace("<turn>", "<|end|><|start|>"),
}


@cache
def fake_tokenizer(source, special=True, extra=(), response_template="null"):
    """With `special`, each marker of the template is a special token. So is each of `extra`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {char: number for number, char in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = [each for each in MARKER.findall(source) if special and not set(each) & set("{'")]
    backend.add_special_tokens([EOS, *extra, *(each for each in markers if "li>" not in each)])
    settings = {
        "templates": {"default": source},
        "special_tokens": {"eos_token": EOS},
        "split_special_tokens": False,
        "response_template": json.loads(response_template),
    }
    return Tokenizer(f"{json.dumps(settings)}\n{backend.to_str()}".encode())


def tool(name, parameters, strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def reply_processor(
    tokenizer, tools=(), messages=QUESTION, parsers=AUTO_PARSERS, is_structured=False, **fields
):
    chat = Chat(messages, tools, **{"tool_choice": "auto" if tools else None, **fields})
    return ChatProcessor(
        chat, tokenizer, reply_format_of(tokenizer, (), parsers), is_structured
    ).reply


def rendered_reply(tokenizer, reasoning="", content="", calls=()):
    """What the template, and so the model, writes after the prompt."""
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {
        "role": "assistant",
        "reasoning": reasoning,
        "content": content,
        "tool_calls": functions,
    }
    whole = tokenizer.template.render(Chat([*QUESTION, turn], add_generation_prompt=False))
    prompt = tokenizer.template.render(Chat(QUESTION))
    assert whole.startswith(prompt)
    return whole[len(prompt) :].removesuffix(EOS)


def random_chunks(text, seed):
    chance = random.Random(seed)
    cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randint(0, len(text))))
    return [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]


def read(processor, chunks):
    """The reasoning, the content and the calls. The arguments of a cut-off call stay text."""
    parser = processor.new_parser()
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    events = join_events([*events, *parser.feed("", last=True)])
    texts = ["".join(e.text for e in events if type(e) is kind) for kind in (Reasoning, Content)]
    calls = [
        (each.name, json.loads(each.arguments) if each.complete else each.arguments)
        for each in events
        if isinstance(each, ToolCall)
    ]
    return *texts, calls
