import json

import pytest

from octavo.bench.dataset import read_dataset
from octavo.bench.workload import Span, Turn
from octavo_core.api.call import Chat
from octavo_core.errors import OctavoError

HELLO = {"role": "user", "content": "héllo"}
AGAIN = {"role": "user", "content": "again"}
SHAREGPT = [("system", "Be brief."), ("human", "héllo"), ("gpt", "Hi."), ("human", "again")]
LAYOUTS = [
    ({"prompt": "héllo", "max_tokens": 3}, [Turn("héllo", 3)]),
    ({"prompt": [5, 6], "output_tokens": 4.0}, [Turn([5, 6], 4)]),
    ({"prompt_token_ids": [5], "prompt": None, "max_tokens": "12"}, [Turn([5], 12)]),
    ({"messages": [HELLO], "max_tokens": None}, [Turn(Chat([HELLO]), 7)]),
    (
        {"custom_id": "a", "body": {"messages": [HELLO], "max_completion_tokens": 2}},
        [Turn(Chat([HELLO]), 2)],
    ),
    ({"turns": ["héllo", "again"]}, [Turn(Chat([HELLO]), 7), Turn(Chat([AGAIN]), 7)]),
    (
        {"conversations": [{"from": who, "value": text} for who, text in SHAREGPT]},
        [
            Turn(Chat([{"role": "system", "content": "Be brief."}, HELLO]), 7),
            Turn(Chat([AGAIN]), 7),
        ],
    ),
]


def read(path, count=None, override=False):
    return read_dataset(path, count, Span(7, 7), override=override, seed=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompts.jsonl"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")]
)
def test_every_layout_is_read_however_the_file_was_saved(path, encoding, newline):
    text = newline.join(json.dumps(line, ensure_ascii=False) for line, _ in LAYOUTS)
    path.write_bytes(text.encode(encoding))
    assert read(path) == [turns for _, turns in LAYOUTS]


def test_flags_choose_the_first_lines_and_replace_their_lengths(path):
    path.write_text('{"prompt": "a", "max_tokens": 3}\n{"prompt": "b"}\n')
    assert read(path, 1, override=True) == [[Turn("a", 7)]]
    with pytest.raises(OctavoError, match=r"--num-requests is 3, but .* holds 2"):
        read(path, 3)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "secret"', "not JSON"),
        ('["secret"]', "one whole JSON object"),
        ('{"question": "secret"}', "needs one of prompt_token_ids, prompt"),
        ('{"prompt": ["secret", "b"]}', "prompt must be one text"),
        ('{"prompt": [true]}', "prompt must be one text"),
        ('{"messages": [{"content": "secret"}]}', "needs a role"),
        ('{"conversations": [{"from": "gpt", "value": "secret"}]}', "one from the user"),
        ('{"prompt": "secret", "max_tokens": 0}', "max_tokens must be"),
        ('{"prompt": "secret", "max_tokens": 1.5}', "max_tokens must be"),
        ('{"prompt": "secret", "max_tokens": NaN}', "max_tokens must be"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(path, line, reason):
    path.write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    with pytest.raises(OctavoError, match=f"line 3: .*{reason}") as error:
        read(path)
    assert "secret" not in str(error.value)


def test_a_missing_or_empty_file_is_refused(path):
    with pytest.raises(OctavoError, match="Cannot read"):
        read(path)
    path.write_text("\n")
    with pytest.raises(OctavoError, match="holds no requests"):
        read(path)
