"""Whatever JSON is sent for an embedding or a score is understood, or refused by name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.errors import InvalidRequest
from octavo_core.frontend.pooling import prepare_pooling
from octavo_core.protocol.pooling import Task
from router.api.endpoint import Caller
from router.http.body import parse_object, validate
from router.http.endpoints import POOLING_ENDPOINTS
from tests.support.damage import cases, json_files, refused_only_with
from tests.support.fake_engine import fake_spec
from tests.support.fake_pooling import pooling_spec
from tests.support.texts import smollm


@pytest.mark.parametrize("endpoint", POOLING_ENDPOINTS, ids=lambda each: each.name)
@cases(0.5)
@given(task=st.sampled_from([Task.EMBED, Task.SCORE]), data=st.data())
def test_any_body_is_understood_or_refused(endpoint, task, data):
    words = [*endpoint.schema.model_fields, "text", "type", "content", "left", "base64"]
    body, model = (
        data.draw(json_files(endpoint.example, words=words)),
        pooling_spec(fake_spec(), task).model,
    )
    tokenizer = smollm()
    with refused_only_with(InvalidRequest):
        job = endpoint.translate(validate(parse_object(body), endpoint.schema), Caller())
        assert prepare_pooling(job.input, model, tokenizer).requests
