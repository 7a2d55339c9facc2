"""What a client is told about a path that has no route."""

import re
from collections.abc import Iterable

from starlette.exceptions import HTTPException

_CHAT = "/v1/chat/completions"
# By the start of the path, without /v1 or /v2.
_ADVICE = {
    "embed|pooling|api/embed": "Use /v1/embeddings",
    "classify|similarity": "Use /v1/score",
    "audio|images|videos|realtime": f"Octavo serves text only, at {_CHAT}",
    "batches|files|uploads|messages/batches": "Octavo stores no files, so answer a batch with "
    "`octavo run-batch`",
    "responses/input_tokens": "Count a conversation's tokens with /tokenize",
    "responses/|conversations|assistants|threads|chat/completions/": "Octavo stores no replies, "
    "so send the whole conversation with each request",
    "complete$": "Use /v1/messages",
    "generate|invocations|api/|chat$": f"Use /v1/completions or {_CHAT}",
    "ping$": "Use /health",
}
_MAX_PATH_CHARS = 200


def missing_route(method: str, path: str, routes: Iterable[str]) -> HTTPException:
    named = f"{method} {path[:_MAX_PATH_CHARS]} is not a route of this server"
    return HTTPException(404, f"{named}. {_advice(_unversioned(path), routes)}.")


def _advice(wanted: str, routes: Iterable[str]) -> str:
    for route in routes:
        if _unversioned(route) == wanted:
            base = "OpenAI's clients need /v1 at its end, and Anthropic's add that themselves"
            return f"Use {route}, and check the base URL: {base}"
    found = (advice for start, advice in _ADVICE.items() if re.match(start, wanted))
    return next(found, "/docs lists the routes")


def _unversioned(path: str) -> str:
    return re.sub(r"^(/+v\d)*/+", "", path)
