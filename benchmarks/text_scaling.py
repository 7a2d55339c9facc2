"""How the router's work on text grows from 12,800 to 128,000 tokens. Linear is a ratio of 10.

python benchmarks/text_scaling.py [--model MODEL]
"""

import argparse
import random
import threading
import time
from collections.abc import Callable

from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.input_processor import prepare
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.hashing import hash_blocks
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Update
from octavo_core.text.detokenizer import Detokenizer
from octavo_core.text.stops import StopMatcher, StopStrings
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer

SIZES = (12_800, 128_000)
ROUNDS = 7
STOPS = [f" the {number} ends" for number in range(64)]

Work = Callable[[], object]


def sample_ids(tokenizer: Tokenizer, count: int) -> list[int]:
    """Words drawn from the whole vocabulary, with characters that span several tokens."""
    words = [
        text for i in range(tokenizer.vocab_size) if (text := tokenizer.token_text(i)).istitle()
    ]
    words += [" the", " 日本語", " 🙂"] * 500
    text = "".join(random.Random(0).choices(words, k=count))
    return tokenizer.encode(text, add_special_tokens=False)[:count]


def workloads(tokenizer: Tokenizer, model_spec: ModelSpec, count: int) -> dict[str, Work]:
    ids = sample_ids(tokenizer, count)
    text, pieces = tokenizer.decode(ids), list(map(tokenizer.token_text, ids))
    stops, near_miss = StopStrings(STOPS), StopStrings(["a" * 4095 + "b"])
    params = SamplingParams(max_tokens=count, stop=STOPS, ignore_eos=True)
    prepared = prepare(GenerateInput(prompt="x", params=params), model_spec, tokenizer)

    def stream() -> None:
        choice = OutputProcessor(prepared, 0, 0.0)
        for offset, token in enumerate(ids):
            choice.feed(Update(0, offset, [token]), 0.0)
            choice.take()

    return {
        "tokenising": lambda: tokenizer.encode(text),
        "hashing": lambda: hash_blocks(bytes(16), ids, model_spec.block_size),
        "all of prepare": lambda: prepare(GenerateInput(prompt=text), model_spec, tokenizer),
        "detokenising": lambda: list(map(Detokenizer(tokenizer, frozenset()).feed, zip(ids))),
        "64 stop strings": lambda: list(map(StopMatcher(stops).feed, pieces)),
        "endless near miss": lambda: list(map(StopMatcher(near_miss).feed, ["aaaa"] * count)),
        "a whole stream": stream,
    }


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def longest_stall(work: Work) -> float:
    """The longest that another thread, such as an event loop, waits while this work runs."""
    thread, longest = threading.Thread(target=work), 0.0
    thread.start()
    while thread.is_alive():
        longest = max(longest, seconds(lambda: time.sleep(0.001)))
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    tokenizer = Tokenizer(bundle_tokenizer(fetch_tokenizer(model)))
    model_spec = ModelSpec(
        name=model, identity="", vocab_size=tokenizer.vocab_size, max_model_len=2**18, block_size=16
    )
    small, large = (workloads(tokenizer, model_spec, size) for size in SIZES)
    print(f"{'ms, best of ' + str(ROUNDS):20}{SIZES[0]:>10,}{SIZES[1]:>10,}{'ratio':>8}")
    for name in small:
        rounds = [(seconds(small[name]), seconds(large[name])) for _ in range(ROUNDS)]
        short, long = map(min, zip(*rounds, strict=True))
        print(f"{name:20}{short * 1e3:10.1f}{long * 1e3:10.1f}{long / short:8.1f}")
    stall = longest_stall(large["all of prepare"])
    print(
        f"longest stall of another thread while the long prompt is prepared: {stall * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    main()
