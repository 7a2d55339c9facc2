import numpy as np
import pytest
import torch

from gpu_worker.speculation.drafter import Drafter
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy
from tests.support.driving import Driver, load, load_with_graphs, random_prompts


class FakeHead(Drafter):
    """Drafts from a list of its own, and keeps the hidden states of the tokens that stand."""

    aux_layers = (1,)

    def __init__(self, request_table, guesses):
        self._table, self._guesses = request_table, torch.tensor(guesses, dtype=torch.int32)
        self.hidden, self.aux = [], []

    def propose(self, rows, wanted):
        table, row = self._table, rows[0]
        table.flush()
        places = slice(int(table.computed[row]) + 1, int(table.computed[row] + wanted[0]) + 1)
        table.tokens[row, places], table.drafted[row] = self._guesses[places], int(wanted[0])

    def observe(self, inputs, output):
        kept = int(self._table.computed[inputs.rows[0]]) - sum(map(len, self.hidden))
        self.hidden.append(output.hidden[:kept].clone())
        self.aux.append(output.aux[0][:kept].clone())


@pytest.mark.parametrize("replay", ["eager", "default", "graphs"])
def test_a_drafter_sees_the_hidden_states_of_accepted_tokens(
    tiny_folder, tiny_reference, monkeypatch, replay
):
    [prompt] = random_prompts([11])
    text = prompt + greedy(tiny_reference, prompt, 14)
    guesses = np.array(text + [0] * 4)
    guesses[[14, 19]] = (guesses[[14, 19]] + 1) % 131
    monkeypatch.setattr("gpu_worker.startup.parts.NgramDrafter", lambda t: FakeHead(t, guesses))
    if replay == "graphs":
        runner = load_with_graphs(tiny_folder, "cpu", spec_method="ngram")
    else:
        runner = load(tiny_folder, spec_method="ngram", enforce_eager=replay == "eager")
    head = runner.speculator.drafter
    head.hidden, head.aux = [], []
    driver = Driver(runner, window=1, drafts=[3], max_num_batched_tokens=8)
    [answer] = driver.generate([prompt], Sampling(max_tokens=14))

    assert prompt + answer.token_ids == text
    assert 0 < answer.accepted < answer.drafted
    with torch.inference_mode():
        states = tiny_reference.model(torch.tensor([text[:-1]]), output_hidden_states=True)
    for seen, wanted in (
        (head.hidden, states.last_hidden_state),
        (head.aux, states.hidden_states[1]),
    ):
        torch.testing.assert_close(torch.cat(seen), wanted[0], atol=2e-4, rtol=1e-4)
