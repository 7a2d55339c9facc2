import json

from pydantic_core import to_json

from octavo_core.api.call import TokenLogprob
from router.openai.logprobs import LogprobColumns, TokenFormatter, chat_logprobs, ranked_logprobs
from tests.support.texts import smollm


def test_worse_token_with_the_same_text_does_not_overwrite_the_better():
    formatter = TokenFormatter(smollm(), as_ids=False)
    better, worse = [each for each in range(300) if formatter.text(each) == "\ufffd"][:2]
    columns = LogprobColumns(1, formatter)
    columns.add([TokenLogprob(worse, "", -3.0, (TokenLogprob(better, "", -0.5),))])
    written = json.loads(to_json(columns.take()))
    assert (written["token_logprobs"], written["top_logprobs"]) == ([-3.0], [{"\ufffd": -0.5}])


def test_logprob_of_minus_infinity_is_still_a_json_number():
    impossible = TokenLogprob(5, "", float("-inf"), (TokenLogprob(6, "", float("-inf")),))
    formatter = TokenFormatter(None, as_ids=True)
    columns = LogprobColumns(1, formatter)
    columns.add([impossible])
    layouts = (
        columns.take(),
        chat_logprobs([impossible], 1, formatter),
        ranked_logprobs([impossible], 1),
    )
    for layout in layouts:
        assert "-9999" in json.dumps(json.loads(to_json(layout)), allow_nan=False)
