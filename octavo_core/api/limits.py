"""A bound on every size that a client controls. docs/limits.md explains them to users.

Each is above what real applications send, and is checked before the work that it bounds.
"""

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1

# A text prompt or a whole chat, both in characters and in UTF-8 bytes: about a million tokens.
MAX_PROMPT_CHARS = 4_000_000
MAX_PROMPT_TOKENS = 2_000_000  # the model's context is usually the tighter bound
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_LABEL_CHARS = 1024  # `model`, `request_id` and `cache_salt`

MAX_IMAGES = 100  # in one prompt, unless --limit-mm-per-prompt says otherwise
MAX_IMAGE_BYTES = 20 << 20  # of one file
MAX_PROMPT_IMAGE_BYTES = 64 << 20  # of all a prompt's files together
MAX_IMAGE_PIXELS = 120_000_000  # by its header
MAX_IMAGE_SIDE = 65_535  # likewise; the most that a JPEG can have
MAX_URL_CHARS = 16_384  # of a remote image
MAX_REDIRECTS = 5
MAX_FETCH_SECONDS = 30.0  # for all of a prompt's remote images
# Of an HTTP body or a gRPC request: a prompt's images fit in base64, beside its text.
MAX_REQUEST_BYTES = 96 << 20
# Of that, what is costly to parse: all but a gRPC request's images, or a body's ASCII strings.
MAX_PLAIN_REQUEST_BYTES = 32 << 20
MAX_GRPC_FIELDS = 1_000_000  # in a request and all its messages. A packed list is one
MAX_BODY_VALUES = 2 * MAX_PROMPT_TOKENS
MAX_BODY_PARTS = 500_000  # strings, keys, arrays and objects, which cost far more than token ids

MAX_POOLING_INPUTS = 10_000  # texts to embed, or documents to score, in one call
MAX_POOLING_CHARS = 16_000_000  # of them all in UTF-8, with a query once for each of its documents

# JSON that a client writes: messages, tools, template variables and schemas.
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 200_000

MAX_CHOICES = 128  # `n`
MAX_STOPS = 64
MAX_STOP_CHARS = 4096  # all of a request's stop strings together
MAX_STOP_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORD_TOKENS = 1024  # of all a request's forbidden token sequences together
MAX_ALLOWED_IDS = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARS = 4096  # all of a request's bad words together
MAX_LOGPROBS = 20  # alternatives at one position
MAX_PROMPT_LOGPROBS = 1_000_000  # choices x prompt tokens x (1 + alternatives)

MAX_GRAMMAR_CHARS = 512_000
MAX_GRAMMAR_OPTIONS = 10_000  # strings in `choice`
# Each choice carries its own copy to its worker, where one plan may admit hundreds.
MAX_GRAMMAR_BYTES = 768_000  # in llguidance's format
MAX_CALL_GRAMMAR_BYTES = 4_000_000  # that, times `n`
MAX_COMPILE_SECONDS = 2.0  # of processor time, for one grammar
MAX_COMPILE_BYTES = 1 << 30
MAX_MASK_SECONDS = 0.25  # of processor time, to find the tokens that a grammar allows next
