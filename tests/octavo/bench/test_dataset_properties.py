"""Datasets in every layout, as people save them, and damaged ones."""

import json

from hypothesis import given
from hypothesis import strategies as st

from octavo.bench.dataset import read_dataset
from octavo.bench.workload import Span, Turn
from octavo_core.api.call import Chat
from octavo_core.errors import OctavoError
from tests.support.damage import (
    cases,
    json_files,
    refused_only_with,
)


def user(text):
    return {"role": "user", "content": text}


# Each layout of a line, with the prompt that it stands for.
LAYOUTS = [
    lambda text: ({"prompt": text}, text),
    lambda text: ({"prompt_token_ids": [*text.encode()]}, [*text.encode()]),
    lambda text: ({"messages": [user(text)]}, Chat([user(text)], ())),
    lambda text: ({"turns": [text]}, Chat([user(text)])),
    lambda text: ({"conversations": [{"from": "human", "value": text}]}, Chat([user(text)])),
]


def dataset(path, content):
    path.write_bytes(content)
    return read_dataset(path, None, Span(7, 7), override=False, seed=0)


@cases(0.3)
@given(
    st.lists(
        st.tuples(st.sampled_from(LAYOUTS), st.text(min_size=1), st.integers(1, 2**31 - 1)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_a_dataset_comes_back_however_it_was_saved(tmp_path, rows, encoding, newline):
    lines = [layout(text)[0] | {"max_tokens": length} for layout, text, length in rows]
    content = newline.join(json.dumps(line, ensure_ascii=False) for line in lines).encode(encoding)
    expected = [[Turn(layout(text)[1], length)] for layout, text, length in rows]
    assert dataset(tmp_path / "prompts.jsonl", content) == expected


@cases(0.5)
@given(
    json_files(*(layout("a")[0] | {"output_len": 5} for layout in LAYOUTS), words=["body", "tools"])
)
def test_a_damaged_dataset_is_read_or_refused(tmp_path, content):
    with refused_only_with(OctavoError):
        assert all(
            turn.max_tokens > 0 for each in dataset(tmp_path / "d", content) for turn in each
        )
