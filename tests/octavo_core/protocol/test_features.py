from dataclasses import fields, replace

import numpy as np
import pytest

from octavo_core.protocol import codec
from octavo_core.protocol.features import KNOWN_FEATURES, TOKENIZER_FEATURES, needed_features
from octavo_core.protocol.request import Request, Sampling
from tests.support.examples import example

PLAIN = Request(
    id=1, prompt=np.int32([1]), sampling=Sampling(max_tokens=1), cache_root=b"", prompt_hashes=[]
)


def test_a_request_that_sets_nothing_needs_nothing():
    assert needed_features([PLAIN]) == set()


@pytest.mark.parametrize("name", sorted(KNOWN_FEATURES))
def test_a_field_that_any_choice_sets_is_named_in_the_submission(name):
    full = example(Request)
    if hasattr(full, name):
        request = replace(PLAIN, **{name: getattr(full, name)})
    else:
        sampling = replace(PLAIN.sampling, **{name: getattr(full.sampling, name)})
        request = replace(PLAIN, sampling=sampling)
    assert list(codec.encode_submission("r", [PLAIN, request]).features) == [name]


def test_every_field_is_a_feature_or_as_old_as_the_protocol_version():
    """A new field with no default would be ignored by older peers: it needs a new version."""
    names = [field.name for cls in (Request, Sampling) for field in fields(cls)]
    assert len(names) == len(set(names))
    required = {"id", "prompt", "sampling", "cache_root", "prompt_hashes", "max_tokens"}
    assert set(names) - KNOWN_FEATURES == required
    assert TOKENIZER_FEATURES < KNOWN_FEATURES
