"""Tokenizer bundles as a model's fine-tuned relatives have them."""

import json

import tokenizers


def edited_bundle(bundle, template=None, *, added=(), special=()):
    """With another chat template, or with more tokens: first those that are not special."""
    header, _, definition = bundle.partition(b"\n")
    settings = json.loads(header)
    if template is not None:
        settings["templates"] = {"default": template}
    if added or special:
        backend = tokenizers.Tokenizer.from_buffer(definition)
        backend.add_tokens(list(added))
        backend.add_special_tokens(list(special))
        definition = backend.to_str().encode()
    return json.dumps(settings).encode() + b"\n" + definition
