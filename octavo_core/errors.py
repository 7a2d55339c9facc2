"""The errors a caller can see. Each API maps them to its own status codes."""


class OctavoError(Exception):
    """Base of every error whose message is meant for a person. It never quotes a prompt."""


class StartupError(OctavoError):
    """A service or `LLM` cannot start. The message is one sentence and says what to change."""


class RestartNeeded(StartupError):
    """This process cannot go on, but another started with the same flags may."""

    EXIT_STATUS = 75  # EX_TEMPFAIL


class InvalidRequest(OctavoError, ValueError):
    """The request can never be served as it stands."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class ContextTooLong(InvalidRequest):
    """The prompt and `max_tokens` do not fit the model's context."""


class TooLarge(InvalidRequest):
    """The request alone passes a limit on load, so no wait would help."""


class ModelNotFound(OctavoError):
    """No replica serves a model of that name."""


class Unauthenticated(OctavoError):
    """The API key is missing or wrong."""


class PermissionDenied(OctavoError):
    """The API key is valid, but lacks the right."""


class Overloaded(OctavoError):
    """Every queue that could take the request is full. Try again later."""


class RateLimited(Overloaded):
    """The API key has used its requests or tokens for now."""


class Unavailable(OctavoError):
    """No replica could be reached in time, or the server is shutting down."""


class RequestFailed(OctavoError):
    """This request broke while it ran. No other request is affected."""


class GrammarFailed(InvalidRequest, RequestFailed):
    """A grammar that compiled could not be followed to its end. Sending it again will not help."""


def printable(text: str) -> str:
    """Protobuf refuses the lone surrogates with which Python spells a path that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
