"""A record in plain sentences."""

from collections.abc import Iterator
from datetime import UTC, datetime

from octavo_core.frontend.phases import MAX_PHASES, OTHER_KEY, Phase
from router.records.record import ChoiceRecord, RequestRecord
from router.timing import Stage

NOTABLE_SECONDS = 0.005  # a shorter part of a phase is not named
SLOW_READER_SECONDS = 0.25
SLOW_READER_TOKENS = 256  # more than a stream gathers for one message

_STAGES: dict[Stage, str] = {
    "read": "to receive its body",
    "parse": "to parse it",
    "turn": "behind the request's other prompts",
    "model": "waiting for a replica of its model",
    "thread": "waiting for a thread",
    "fetch": "to fetch its images",
    "images": "to have a replica decode its images",
    "tokenize": "to template and tokenise its prompt",
    "grammar": "to tokenise its prompt and set up its grammar",
    "check": "until the request's other prompts were checked",
}
_WAITS = {
    "sequence_cap": "for a free row (--max-num-seqs)",
    "free_blocks": "for free KV blocks",
    "adapter_slot": "for a free adapter slot (--max-loras)",
    "kv_load": "for KV to be loaded",
    "image": "for an image to be decoded and resized",
    "encoder": "for other images to be encoded",
    "token_budget": "for room in a step (--max-num-batched-tokens)",
}
_ROUTES = {
    "prefix": "which had its prefix",
    "restore": "which had its prefix in host memory or on disk",
    "pull": "which had little to do, and could pull its prefix from another",
    "reattached": "the same worker under a new id, which had kept its KV",
    "hash": "to which its prefix hashes",
    "adapter": "which had a slot for its adapter",
    "load": "as the least loaded",
    "round-robin": "whose turn it was",
    "only": "as the only one that could take it",
    "requeue": "which could start it sooner",
}
_ENDS = {
    "preempted": "It was preempted, to give its row or its KV blocks to another request.",
    "refused": "That replica's queue was full.",
    "no_adapter": "That replica no longer had its adapter.",
    "moved": "That replica was draining or gone, so the request moved.",
    "lost": "That replica was lost.",
    "withdrawn": "It was taken out of that queue.",
    "faulted": "That replica failed it.",
}
_FAILURES = {
    "Cancelled": "The client went away, or its deadline passed.",
    "ContextTooLong": "The prompt, with any max_tokens, did not fit the model's context.",
    "ModelNotFound": "No model has the name that it asked for.",
    "GrammarFailed": "Its grammar could not be followed to the end.",
}


def sentences(record: RequestRecord) -> list[str]:
    lines = [_headline(record)]
    if record.failure:
        lines.append(_failure(record))
    if record.choices:
        lines.append(_verdict(record.choices[0], record.is_pooled))
    if not record.choices or max(record.stages.values(), default=0) >= NOTABLE_SECONDS:
        lines.append(_preparation(record))
    if record.choice_count > len(record.choices):
        parts = "inputs" if record.is_pooled else "choices"
        lines.append(f"Of its {record.choice_count} {parts}, the slowest follow.")
    for choice in record.choices:
        if record.choice_count > 1:
            name = f"Choice {choice.index} of prompt {choice.prompt}"
            lines.append(f"Input {choice.index}:" if record.is_pooled else f"{name}:")
        lines += _course(record, choice)
    return lines + list(_reader(record))


def _headline(record: RequestRecord) -> str:
    when = datetime.fromtimestamp(record.arrived, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    model = f" for {record.model}" if record.model else ""
    if record.adapter:
        model = f" for adapter {record.adapter} of {record.model}"
    key = "no valid key" if record.key is None else f"key {record.key}"
    verb = {"open": "has been open for", "finished": "finished after", "failed": "failed after"}
    arrival = f"{record.request_id} arrived on {record.route}{model} at {when}, with {key}"
    return f"{arrival}, and {verb[record.state]} {_time(record.seconds)}."


def _failure(record: RequestRecord) -> str:
    cause = (_FAILURES.get(record.failure) or record.detail).removesuffix(".")
    ending = f" {cause[0].upper()}{cause[1:]}." if cause else ""
    return f"It ended as {record.failure}.{ending}"


def _verdict(choice: ChoiceRecord, is_pooled: bool) -> str:
    parts = {
        "preparation": choice.prepare_seconds,
        "queueing": choice.queue_seconds,
        "prefill": choice.prefill_seconds,
        **({} if is_pooled else {"decoding": choice.decode_seconds}),
    }
    listed = ", ".join(f"{name} {_time(seconds)}" for name, seconds in parts.items())
    return f"The largest part is {max(parts, key=parts.__getitem__)}: {listed}."


def _preparation(record: RequestRecord) -> str:
    unfinished = record.state == "open" and not record.choices
    verb = "It is still being prepared, after" if unfinished else "Preparation took"
    notable = [
        f"{_time(seconds)} {_STAGES[stage]}"
        for stage, seconds in record.stages.items()
        if seconds >= NOTABLE_SECONDS
    ]
    return f"{verb} {_time(sum(record.stages.values()))}{_listed(notable)}."


def _course(record: RequestRecord, choice: ChoiceRecord) -> Iterator[str]:
    is_open = record.state == "open" and not choice.finish_reason
    previous = None
    for number, phase in enumerate(choice.phases):
        if choice.omitted_phases and number == MAX_PHASES // 2:
            moves = f"{choice.preemptions} preemptions and {choice.migrations} migrations"
            yield f"{choice.omitted_phases} phases are left out here. In all there were {moves}."
            previous = None
        ongoing = is_open and number == len(choice.phases) - 1
        if phase.name == "queue" and not (previous and previous.ended_by == "preempted"):
            reason = _ROUTES.get(phase.route_reason, "")
            yield (
                f"It went to replica {phase.replica} {reason}".strip() + f" ({phase.route_reason})."
            )
        if phase.name != "route" or phase.seconds >= NOTABLE_SECONDS or ongoing:
            yield _phase(phase, choice, ongoing, record)
        if phase.ended_by:
            yield _ENDS.get(phase.ended_by, f"That replica gave it back ({phase.ended_by}).")
        previous = phase
    if choice.first_token_seconds is not None:
        ending = f", to a finish by {choice.finish_reason}" if choice.finish_reason else ""
        tokens = _count(choice.completion_tokens, "token")
        first = _time(choice.first_token_seconds)
        verb = "has generated" if is_open else "generated"
        yield f"It {verb} {tokens}{ending}. The first came {first} after its arrival."


def _phase(phase: Phase, choice: ChoiceRecord, ongoing: bool, record: RequestRecord) -> str:
    took = _time(phase.seconds)
    match phase.name:
        case "route":
            verb = "has waited" if ongoing else "waited"
            turn = "for its turn among the call's inputs, or " * record.is_pooled
            return f"It {verb} {took} in the router {turn}for a replica that could take it."
        case "queue":
            waits = _waits(phase, record.has_grammar)
            return f"It {'has queued' if ongoing else 'queued'} for {took}{waits}"
        case "prefill":
            cached = min(phase.cached_tokens or 0, choice.prompt_tokens)
            hit = f"{cached} of {_count(choice.prompt_tokens, 'prompt token')} cached"
            return (
                f"Prefill {'has taken' if ongoing else 'took'} {took}, with {hit}.{_loads(phase)}"
            )
        case "decode":
            return f"It {'has decoded' if ongoing else 'decoded'} for {took}."


def _loads(phase: Phase) -> str:
    """After a move or a preemption, these include tokens of the output."""
    sources = {
        "restored from host memory or disk": phase.restored_tokens,
        "transferred from another replica": phase.transferred_tokens,
    }
    return "".join(
        f" The KV of {_count(tokens, 'token')} was {how}."
        for how, tokens in sources.items()
        if tokens
    )


def _waits(phase: Phase, has_grammar: bool) -> str:
    waits = {reason: took for reason, took in phase.waits.items() if took >= NOTABLE_SECONDS}
    behind = waits.pop(OTHER_KEY, 0.0)
    rest = phase.seconds - sum(waits.values())
    notable = [
        f"{_time(took)} {_WAITS.get(reason, f'held by {reason}')}"
        for reason, took in sorted(waits.items(), key=lambda wait: -wait[1])
    ]
    if rest >= max(0.25, phase.seconds / 10):  # beyond what the interval of load reports leaves
        own = "its grammar to be compiled" if has_grammar else "a shared prefix to be computed"
        notable.append(f"{_time(rest)} with room to spare, for steps in flight or for {own}")
    shares = f" For {_time(behind)} of that, another key was next by its fair share."
    return f"{_listed(notable)}.{shares if behind else ''}"


def _reader(record: RequestRecord) -> Iterator[str]:
    if not record.choices:
        return
    slowest, unread = record.choices[0], max(choice.unread_tokens for choice in record.choices)
    late = record.seconds - slowest.seconds
    if slowest.finish_reason and late >= SLOW_READER_SECONDS:
        verb = "has gone on for" if record.state == "open" else "went on for"
        cause = "the client read slowly, or the reply was long to encode"
        yield f"The reply {verb} {_time(late)} after its last token: {cause}."
    elif unread > SLOW_READER_TOKENS:
        yield f"The client was reading slowly, {unread} tokens behind."


def _listed(parts: list[str]) -> str:
    return f": {', '.join(parts)}" if parts else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
