"""Prompts with fake images, prepared as a router prepares them."""

import base64
from dataclasses import replace
from functools import cache

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.image_sources import image_sources
from octavo_core.frontend.image_tokens import PromptImage
from octavo_core.frontend.input_processor import prepare
from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import ImageFile
from octavo_core.text.tokenizer import Tokenizer
from tests.support.bundles import edited_bundle
from tests.support.fake_engine import smollm_bundle
from tests.support.fake_images import PLACEHOLDER, fake_expansion, image_limits
from tests.support.texts import MODEL_SPEC

VISION_SPEC = replace(MODEL_SPEC, max_model_len=1024, images=image_limits()["images"])
CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '" + PLACEHOLDER + "' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}" + CONTENT + "{{ m.tool_calls }}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def vision_bundle():
    """SmolLM2's tokenizer, with a template that shows the fake's images."""
    return edited_bundle(smollm_bundle(), TEMPLATE)


@cache
def vision_tokenizer():
    return Tokenizer(vision_bundle())


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def say(role, *parts, **more):
    """A message of texts and files, in OpenAI's form."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content, **more}


def prepared(prompt, tokenizer=None, spec=VISION_SPEC, expand=fake_expansion, **options):
    """Keyword arguments are fields of `GenerateInput`."""
    given = GenerateInput(prompt=prompt, **{"params": SamplingParams(max_tokens=1)} | options)
    owner = {"salt": given.cache_salt, "tenant": given.tenant}
    files = [
        ImageFile(digest=image_digest(each.data, **owner), data=each.data)
        for each in image_sources(prompt, spec)
    ]
    images = [PromptImage(file, expand(file.data)) for file in files]
    return prepare(given, spec, tokenizer or vision_tokenizer(), images=images)


def request_of(*arguments, **options):
    return prepared(*arguments, **options).requests[0]
