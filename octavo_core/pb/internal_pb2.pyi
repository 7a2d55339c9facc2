from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReplicaCount(_message.Message):
    __slots__ = ("replicas", "routers")
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    replicas: int
    routers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replicas: _Optional[int] = ..., routers: _Optional[_Iterable[str]] = ...) -> None: ...

class TokenizerDigest(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ModelSpec(_message.Message):
    __slots__ = ("name", "identity", "vocab_size", "max_model_len", "block_size", "eos_ids", "sampling_defaults", "tokenizer_digest", "aliases", "template_kwargs", "images", "pooling", "no_images")
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    NO_IMAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    identity: str
    vocab_size: int
    max_model_len: int
    block_size: int
    eos_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_defaults: _containers.ScalarMap[str, float]
    tokenizer_digest: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    template_kwargs: str
    images: ImageSpec
    pooling: PoolingSpec
    no_images: str
    def __init__(self, name: _Optional[str] = ..., identity: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., block_size: _Optional[int] = ..., eos_ids: _Optional[_Iterable[int]] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., tokenizer_digest: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., template_kwargs: _Optional[str] = ..., images: _Optional[_Union[ImageSpec, _Mapping]] = ..., pooling: _Optional[_Union[PoolingSpec, _Mapping]] = ..., no_images: _Optional[str] = ...) -> None: ...

class PoolingSpec(_message.Message):
    __slots__ = ("task", "dimensions", "whole_prompts", "reads_all_tokens", "normalize", "sigmoid", "lowercase", "matryoshka_dimensions", "prompt", "pair_template", "pad_id")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    READS_ALL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    SIGMOID_FIELD_NUMBER: _ClassVar[int]
    LOWERCASE_FIELD_NUMBER: _ClassVar[int]
    MATRYOSHKA_DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PAIR_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    PAD_ID_FIELD_NUMBER: _ClassVar[int]
    task: str
    dimensions: int
    whole_prompts: bool
    reads_all_tokens: bool
    normalize: bool
    sigmoid: bool
    lowercase: bool
    matryoshka_dimensions: _containers.RepeatedScalarFieldContainer[int]
    prompt: str
    pair_template: bool
    pad_id: int
    def __init__(self, task: _Optional[str] = ..., dimensions: _Optional[int] = ..., whole_prompts: _Optional[bool] = ..., reads_all_tokens: _Optional[bool] = ..., normalize: _Optional[bool] = ..., sigmoid: _Optional[bool] = ..., lowercase: _Optional[bool] = ..., matryoshka_dimensions: _Optional[_Iterable[int]] = ..., prompt: _Optional[str] = ..., pair_template: _Optional[bool] = ..., pad_id: _Optional[int] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("id", "model", "num_blocks", "max_num_seqs", "max_num_batched_tokens", "pp_size", "spec_tokens", "kv_groups", "features", "step_downs", "attention_ranks", "snapshot_blocks", "draft_head", "max_loras", "kv", "role", "encoder")
    class StepDownsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SPEC_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_GROUPS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    STEP_DOWNS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_RANKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_HEAD_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: ModelSpec
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    pp_size: int
    spec_tokens: int
    kv_groups: _containers.RepeatedCompositeFieldContainer[KVGroupSpec]
    features: _containers.RepeatedScalarFieldContainer[str]
    step_downs: _containers.ScalarMap[str, str]
    attention_ranks: int
    snapshot_blocks: int
    draft_head: bool
    max_loras: int
    kv: KVSpec
    role: str
    encoder: EncoderSpec
    def __init__(self, id: _Optional[str] = ..., model: _Optional[_Union[ModelSpec, _Mapping]] = ..., num_blocks: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., pp_size: _Optional[int] = ..., spec_tokens: _Optional[int] = ..., kv_groups: _Optional[_Iterable[_Union[KVGroupSpec, _Mapping]]] = ..., features: _Optional[_Iterable[str]] = ..., step_downs: _Optional[_Mapping[str, str]] = ..., attention_ranks: _Optional[int] = ..., snapshot_blocks: _Optional[int] = ..., draft_head: _Optional[bool] = ..., max_loras: _Optional[int] = ..., kv: _Optional[_Union[KVSpec, _Mapping]] = ..., role: _Optional[str] = ..., encoder: _Optional[_Union[EncoderSpec, _Mapping]] = ...) -> None: ...

class KVGroupSpec(_message.Message):
    __slots__ = ("window",)
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    window: int
    def __init__(self, window: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "choice", "stop_ids", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs", "prompt_logprobs", "grammar", "allowed_token_ids", "bad_words", "logprob_token_ids")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    STOP_IDS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    choice: int
    stop_ids: _containers.RepeatedScalarFieldContainer[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    prompt_logprobs: int
    grammar: str
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    logprob_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., stop_ids: _Optional[_Iterable[int]] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[str] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ..., logprob_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("chosen", "top_ids", "top")
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    chosen: bytes
    top_ids: bytes
    top: bytes
    def __init__(self, chosen: _Optional[bytes] = ..., top_ids: _Optional[bytes] = ..., top: _Optional[bytes] = ...) -> None: ...

class FromWorker(_message.Message):
    __slots__ = ("tokenizer", "replica", "result", "heartbeat", "drain_seconds", "moved", "adapter_answer", "kv_report", "image_answer", "held_seconds", "moving_from", "adapters")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ANSWER_FIELD_NUMBER: _ClassVar[int]
    KV_REPORT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ANSWER_FIELD_NUMBER: _ClassVar[int]
    HELD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVING_FROM_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: Chunk
    replica: Replica
    result: StepResult
    heartbeat: Empty
    drain_seconds: float
    moved: Empty
    adapter_answer: AdapterAnswer
    kv_report: KVReport
    image_answer: ImageAnswer
    held_seconds: float
    moving_from: ReplicaCount
    adapters: ReplicaAdapters
    def __init__(self, tokenizer: _Optional[_Union[Chunk, _Mapping]] = ..., replica: _Optional[_Union[Replica, _Mapping]] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., heartbeat: _Optional[_Union[Empty, _Mapping]] = ..., drain_seconds: _Optional[float] = ..., moved: _Optional[_Union[Empty, _Mapping]] = ..., adapter_answer: _Optional[_Union[AdapterAnswer, _Mapping]] = ..., kv_report: _Optional[_Union[KVReport, _Mapping]] = ..., image_answer: _Optional[_Union[ImageAnswer, _Mapping]] = ..., held_seconds: _Optional[float] = ..., moving_from: _Optional[_Union[ReplicaCount, _Mapping]] = ..., adapters: _Optional[_Union[ReplicaAdapters, _Mapping]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("number", "new_requests", "block_rows", "block_ids", "rows", "counts", "drafts", "released_rows", "block_groups", "block_columns", "steps", "matcher_tasks", "released_matchers", "restores", "saves", "adapter_loads", "kv_changes", "encoder_changes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NEW_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ROWS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_ROWS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_GROUPS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MATCHER_TASKS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_MATCHERS_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOADS_FIELD_NUMBER: _ClassVar[int]
    KV_CHANGES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_CHANGES_FIELD_NUMBER: _ClassVar[int]
    number: int
    new_requests: _containers.RepeatedCompositeFieldContainer[NewRequest]
    block_rows: bytes
    block_ids: bytes
    rows: bytes
    counts: bytes
    drafts: bytes
    released_rows: bytes
    block_groups: bytes
    block_columns: bytes
    steps: int
    matcher_tasks: _containers.RepeatedCompositeFieldContainer[MatcherTask]
    released_matchers: _containers.RepeatedScalarFieldContainer[int]
    restores: _containers.RepeatedCompositeFieldContainer[StateCopy]
    saves: _containers.RepeatedCompositeFieldContainer[StateCopy]
    adapter_loads: _containers.RepeatedCompositeFieldContainer[AdapterLoad]
    kv_changes: _containers.RepeatedCompositeFieldContainer[KVChanges]
    encoder_changes: _containers.RepeatedCompositeFieldContainer[EncoderChanges]
    def __init__(self, number: _Optional[int] = ..., new_requests: _Optional[_Iterable[_Union[NewRequest, _Mapping]]] = ..., block_rows: _Optional[bytes] = ..., block_ids: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., drafts: _Optional[bytes] = ..., released_rows: _Optional[bytes] = ..., block_groups: _Optional[bytes] = ..., block_columns: _Optional[bytes] = ..., steps: _Optional[int] = ..., matcher_tasks: _Optional[_Iterable[_Union[MatcherTask, _Mapping]]] = ..., released_matchers: _Optional[_Iterable[int]] = ..., restores: _Optional[_Iterable[_Union[StateCopy, _Mapping]]] = ..., saves: _Optional[_Iterable[_Union[StateCopy, _Mapping]]] = ..., adapter_loads: _Optional[_Iterable[_Union[AdapterLoad, _Mapping]]] = ..., kv_changes: _Optional[_Iterable[_Union[KVChanges, _Mapping]]] = ..., encoder_changes: _Optional[_Iterable[_Union[EncoderChanges, _Mapping]]] = ...) -> None: ...

class AdapterLoad(_message.Message):
    __slots__ = ("slot", "digest")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    slot: int
    digest: str
    def __init__(self, slot: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class StateCopy(_message.Message):
    __slots__ = ("row", "block_ids", "step")
    ROW_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    row: int
    block_ids: bytes
    step: int
    def __init__(self, row: _Optional[int] = ..., block_ids: _Optional[bytes] = ..., step: _Optional[int] = ...) -> None: ...

class MatcherTask(_message.Message):
    __slots__ = ("matcher", "tenant", "grammar", "source", "token_ids")
    MATCHER_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    matcher: int
    tenant: str
    grammar: str
    source: int
    token_ids: bytes
    def __init__(self, matcher: _Optional[int] = ..., tenant: _Optional[str] = ..., grammar: _Optional[str] = ..., source: _Optional[int] = ..., token_ids: _Optional[bytes] = ...) -> None: ...

class NewRequest(_message.Message):
    __slots__ = ("row", "token_ids", "prompt_len", "computed", "sampling", "label", "matcher", "masks_ahead", "adapter_slot", "images", "second_segment")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    MATCHER_FIELD_NUMBER: _ClassVar[int]
    MASKS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    row: int
    token_ids: bytes
    prompt_len: int
    computed: int
    sampling: Sampling
    label: str
    matcher: int
    masks_ahead: bool
    adapter_slot: int
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    second_segment: int
    def __init__(self, row: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., prompt_len: _Optional[int] = ..., computed: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., label: _Optional[str] = ..., matcher: _Optional[int] = ..., masks_ahead: _Optional[bool] = ..., adapter_slot: _Optional[int] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ..., second_segment: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("number", "counts", "token_ids", "drafted", "logprobs", "prompt_logprobs", "errors", "device_seconds", "draft_seconds", "idle_seconds", "empty_draft_slots", "deferred", "ready_matchers", "pooled")
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Logprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...
    class PromptLogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Logprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class PooledEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EMPTY_DRAFT_SLOTS_FIELD_NUMBER: _ClassVar[int]
    DEFERRED_FIELD_NUMBER: _ClassVar[int]
    READY_MATCHERS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    number: int
    counts: bytes
    token_ids: bytes
    drafted: bytes
    logprobs: _containers.MessageMap[int, Logprobs]
    prompt_logprobs: _containers.MessageMap[int, Logprobs]
    errors: _containers.ScalarMap[int, str]
    device_seconds: float
    draft_seconds: float
    idle_seconds: float
    empty_draft_slots: int
    deferred: _containers.RepeatedScalarFieldContainer[int]
    ready_matchers: _containers.RepeatedScalarFieldContainer[int]
    pooled: _containers.ScalarMap[int, bytes]
    def __init__(self, number: _Optional[int] = ..., counts: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., drafted: _Optional[bytes] = ..., logprobs: _Optional[_Mapping[int, Logprobs]] = ..., prompt_logprobs: _Optional[_Mapping[int, Logprobs]] = ..., errors: _Optional[_Mapping[int, str]] = ..., device_seconds: _Optional[float] = ..., draft_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., empty_draft_slots: _Optional[int] = ..., deferred: _Optional[_Iterable[int]] = ..., ready_matchers: _Optional[_Iterable[int]] = ..., pooled: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class FromRouter(_message.Message):
    __slots__ = ("submissions", "aborts", "withdrawals", "prefills_ended")
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWALS_FIELD_NUMBER: _ClassVar[int]
    PREFILLS_ENDED_FIELD_NUMBER: _ClassVar[int]
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    aborts: _containers.RepeatedScalarFieldContainer[int]
    withdrawals: _containers.RepeatedScalarFieldContainer[int]
    prefills_ended: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., aborts: _Optional[_Iterable[int]] = ..., withdrawals: _Optional[_Iterable[int]] = ..., prefills_ended: _Optional[_Iterable[int]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("replica_id", "tokens")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, replica_id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Granted(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    def __init__(self, requests: _Optional[int] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("replica_id", "prompt", "cache_root", "prompt_hashes", "priority", "label", "choices", "tenant", "features", "weight", "requeued", "adapter", "kv_source", "images", "image_files", "second_segment")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CACHE_ROOT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HASHES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REQUEUED_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FILES_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    prompt: bytes
    cache_root: bytes
    prompt_hashes: _containers.RepeatedScalarFieldContainer[bytes]
    priority: int
    label: str
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    tenant: str
    features: _containers.RepeatedScalarFieldContainer[str]
    weight: float
    requeued: bool
    adapter: str
    kv_source: KVSource
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    image_files: _containers.RepeatedCompositeFieldContainer[ImageFile]
    second_segment: int
    def __init__(self, replica_id: _Optional[str] = ..., prompt: _Optional[bytes] = ..., cache_root: _Optional[bytes] = ..., prompt_hashes: _Optional[_Iterable[bytes]] = ..., priority: _Optional[int] = ..., label: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ..., tenant: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., weight: _Optional[float] = ..., requeued: _Optional[bool] = ..., adapter: _Optional[str] = ..., kv_source: _Optional[_Union[KVSource, _Mapping]] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ..., image_files: _Optional[_Iterable[_Union[ImageFile, _Mapping]]] = ..., second_segment: _Optional[int] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("id", "sampling", "output")
    ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    id: int
    sampling: Sampling
    output: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., output: _Optional[_Iterable[int]] = ...) -> None: ...

class ToRouter(_message.Message):
    __slots__ = ("updates", "replica_list", "loads", "adapters")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    REPLICA_LIST_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    updates: Updates
    replica_list: ReplicaList
    loads: Loads
    adapters: _containers.RepeatedCompositeFieldContainer[ReplicaAdapters]
    def __init__(self, updates: _Optional[_Union[Updates, _Mapping]] = ..., replica_list: _Optional[_Union[ReplicaList, _Mapping]] = ..., loads: _Optional[_Union[Loads, _Mapping]] = ..., adapters: _Optional[_Iterable[_Union[ReplicaAdapters, _Mapping]]] = ...) -> None: ...

class ReplicaList(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    def __init__(self, replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ...) -> None: ...

class Loads(_message.Message):
    __slots__ = ("loads", "submissions_seen")
    LOADS_FIELD_NUMBER: _ClassVar[int]
    SUBMISSIONS_SEEN_FIELD_NUMBER: _ClassVar[int]
    loads: _containers.RepeatedCompositeFieldContainer[Load]
    submissions_seen: int
    def __init__(self, loads: _Optional[_Iterable[_Union[Load, _Mapping]]] = ..., submissions_seen: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("replica_id", "running", "waiting", "prefill_tokens", "free_blocks", "draining", "blocked_by", "next_tenant", "most_free_blocks", "adapters_in_slots", "free_adapter_slots", "loading", "kv_rates")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_BY_FIELD_NUMBER: _ClassVar[int]
    NEXT_TENANT_FIELD_NUMBER: _ClassVar[int]
    MOST_FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_IN_SLOTS_FIELD_NUMBER: _ClassVar[int]
    FREE_ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    KV_RATES_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    running: int
    waiting: int
    prefill_tokens: int
    free_blocks: int
    draining: bool
    blocked_by: str
    next_tenant: str
    most_free_blocks: int
    adapters_in_slots: _containers.RepeatedScalarFieldContainer[str]
    free_adapter_slots: int
    loading: int
    kv_rates: KVRates
    def __init__(self, replica_id: _Optional[str] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., free_blocks: _Optional[int] = ..., draining: _Optional[bool] = ..., blocked_by: _Optional[str] = ..., next_tenant: _Optional[str] = ..., most_free_blocks: _Optional[int] = ..., adapters_in_slots: _Optional[_Iterable[str]] = ..., free_adapter_slots: _Optional[int] = ..., loading: _Optional[int] = ..., kv_rates: _Optional[_Union[KVRates, _Mapping]] = ...) -> None: ...

class Updates(_message.Message):
    __slots__ = ("request_ids", "offsets", "counts", "token_ids", "details", "drafted")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: UpdateDetail
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[UpdateDetail, _Mapping]] = ...) -> None: ...
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    request_ids: bytes
    offsets: bytes
    counts: bytes
    token_ids: bytes
    details: _containers.MessageMap[int, UpdateDetail]
    drafted: bytes
    def __init__(self, request_ids: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., details: _Optional[_Mapping[int, UpdateDetail]] = ..., drafted: _Optional[bytes] = ...) -> None: ...

class UpdateDetail(_message.Message):
    __slots__ = ("logprobs", "prompt_logprobs", "cached_tokens", "preempted", "end", "error", "restored_tokens", "transferred_tokens", "pooled")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESTORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    logprobs: Logprobs
    prompt_logprobs: Logprobs
    cached_tokens: int
    preempted: bool
    end: str
    error: str
    restored_tokens: int
    transferred_tokens: int
    pooled: bytes
    def __init__(self, logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., prompt_logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., preempted: _Optional[bool] = ..., end: _Optional[str] = ..., error: _Optional[str] = ..., restored_tokens: _Optional[int] = ..., transferred_tokens: _Optional[int] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class ImageSpec(_message.Message):
    __slots__ = ("placeholder", "token_id", "max_per_prompt", "bidirectional")
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_PER_PROMPT_FIELD_NUMBER: _ClassVar[int]
    BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    placeholder: str
    token_id: int
    max_per_prompt: int
    bidirectional: bool
    def __init__(self, placeholder: _Optional[str] = ..., token_id: _Optional[int] = ..., max_per_prompt: _Optional[int] = ..., bidirectional: _Optional[bool] = ...) -> None: ...

class EncoderSpec(_message.Message):
    __slots__ = ("step_tokens", "cache_tokens")
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    step_tokens: int
    cache_tokens: int
    def __init__(self, step_tokens: _Optional[int] = ..., cache_tokens: _Optional[int] = ...) -> None: ...

class ImageFile(_message.Message):
    __slots__ = ("digest", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Expansion(_message.Message):
    __slots__ = ("text", "lengths", "grid")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    text: str
    lengths: _containers.RepeatedScalarFieldContainer[int]
    grid: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, text: _Optional[str] = ..., lengths: _Optional[_Iterable[int]] = ..., grid: _Optional[_Iterable[int]] = ...) -> None: ...

class ImageReply(_message.Message):
    __slots__ = ("expansion", "error", "unavailable", "suspect", "busy")
    EXPANSION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    expansion: Expansion
    error: str
    unavailable: bool
    suspect: bool
    busy: bool
    def __init__(self, expansion: _Optional[_Union[Expansion, _Mapping]] = ..., error: _Optional[str] = ..., unavailable: _Optional[bool] = ..., suspect: _Optional[bool] = ..., busy: _Optional[bool] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("digest", "starts", "lengths", "grid")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    starts: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    grid: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[bytes] = ..., starts: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., grid: _Optional[_Iterable[int]] = ...) -> None: ...

class ImagePiece(_message.Message):
    __slots__ = ("digest", "index")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    index: int
    def __init__(self, digest: _Optional[bytes] = ..., index: _Optional[int] = ...) -> None: ...

class EncoderChanges(_message.Message):
    __slots__ = ("attention_rank", "released", "added", "encoded")
    ATTENTION_RANK_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    attention_rank: int
    released: _containers.RepeatedScalarFieldContainer[bytes]
    added: _containers.RepeatedCompositeFieldContainer[ImageFile]
    encoded: _containers.RepeatedCompositeFieldContainer[ImagePiece]
    def __init__(self, attention_rank: _Optional[int] = ..., released: _Optional[_Iterable[bytes]] = ..., added: _Optional[_Iterable[_Union[ImageFile, _Mapping]]] = ..., encoded: _Optional[_Iterable[_Union[ImagePiece, _Mapping]]] = ...) -> None: ...

class ImageQuery(_message.Message):
    __slots__ = ("replica_id", "file", "tenant")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    file: ImageFile
    tenant: str
    def __init__(self, replica_id: _Optional[str] = ..., file: _Optional[_Union[ImageFile, _Mapping]] = ..., tenant: _Optional[str] = ...) -> None: ...

class ImageTask(_message.Message):
    __slots__ = ("id", "file", "tenant")
    ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    id: int
    file: ImageFile
    tenant: str
    def __init__(self, id: _Optional[int] = ..., file: _Optional[_Union[ImageFile, _Mapping]] = ..., tenant: _Optional[str] = ...) -> None: ...

class ImageAnswer(_message.Message):
    __slots__ = ("id", "reply")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: ImageReply
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[_Union[ImageReply, _Mapping]] = ...) -> None: ...

class AdapterSpec(_message.Message):
    __slots__ = ("name", "path", "digest", "version", "rank", "error")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    digest: str
    version: int
    rank: int
    error: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., digest: _Optional[str] = ..., version: _Optional[int] = ..., rank: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class ReplicaAdapters(_message.Message):
    __slots__ = ("replica_id", "specs", "held")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    SPECS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    specs: _containers.RepeatedCompositeFieldContainer[AdapterSpec]
    held: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replica_id: _Optional[str] = ..., specs: _Optional[_Iterable[_Union[AdapterSpec, _Mapping]]] = ..., held: _Optional[_Iterable[str]] = ...) -> None: ...

class AdapterRead(_message.Message):
    __slots__ = ("replica_id", "name", "path")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    name: str
    path: str
    def __init__(self, replica_id: _Optional[str] = ..., name: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class AdapterChange(_message.Message):
    __slots__ = ("replica_id", "specs")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    SPECS_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    specs: _containers.RepeatedCompositeFieldContainer[AdapterSpec]
    def __init__(self, replica_id: _Optional[str] = ..., specs: _Optional[_Iterable[_Union[AdapterSpec, _Mapping]]] = ...) -> None: ...

class AdapterReply(_message.Message):
    __slots__ = ("spec", "fault", "error")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    spec: AdapterSpec
    fault: str
    error: str
    def __init__(self, spec: _Optional[_Union[AdapterSpec, _Mapping]] = ..., fault: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class ReplicaId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class AdapterTask(_message.Message):
    __slots__ = ("id", "read", "change", "fetch", "in_use")
    ID_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    id: int
    read: AdapterRead
    change: AdapterChange
    fetch: AdapterLoad
    in_use: Digests
    def __init__(self, id: _Optional[int] = ..., read: _Optional[_Union[AdapterRead, _Mapping]] = ..., change: _Optional[_Union[AdapterChange, _Mapping]] = ..., fetch: _Optional[_Union[AdapterLoad, _Mapping]] = ..., in_use: _Optional[_Union[Digests, _Mapping]] = ...) -> None: ...

class Digests(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, digests: _Optional[_Iterable[str]] = ...) -> None: ...

class AdapterAnswer(_message.Message):
    __slots__ = ("id", "reply")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: AdapterReply
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[_Union[AdapterReply, _Mapping]] = ...) -> None: ...

class KVSpec(_message.Message):
    __slots__ = ("layout", "block_bytes", "shards", "addresses", "host_blocks", "disk_blocks")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    layout: str
    block_bytes: int
    shards: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    host_blocks: int
    disk_blocks: int
    def __init__(self, layout: _Optional[str] = ..., block_bytes: _Optional[int] = ..., shards: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., host_blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ...) -> None: ...

class KVSource(_message.Message):
    __slots__ = ("replica_id", "addresses", "handover")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    HANDOVER_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    handover: str
    def __init__(self, replica_id: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., handover: _Optional[str] = ...) -> None: ...

class KVEntries(_message.Message):
    __slots__ = ("groups", "names", "depths", "block_ids")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    DEPTHS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    groups: bytes
    names: _containers.RepeatedScalarFieldContainer[bytes]
    depths: bytes
    block_ids: bytes
    def __init__(self, groups: _Optional[bytes] = ..., names: _Optional[_Iterable[bytes]] = ..., depths: _Optional[bytes] = ..., block_ids: _Optional[bytes] = ...) -> None: ...

class KVLoad(_message.Message):
    __slots__ = ("id", "entries", "peer", "seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    entries: KVEntries
    peer: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    def __init__(self, id: _Optional[int] = ..., entries: _Optional[_Union[KVEntries, _Mapping]] = ..., peer: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class KVChanges(_message.Message):
    __slots__ = ("attention_rank", "dropped", "evicted", "loads", "cancelled_loads", "cached", "spoiled")
    ATTENTION_RANK_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_LOADS_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    SPOILED_FIELD_NUMBER: _ClassVar[int]
    attention_rank: int
    dropped: bytes
    evicted: KVEntries
    loads: _containers.RepeatedCompositeFieldContainer[KVLoad]
    cancelled_loads: _containers.RepeatedScalarFieldContainer[int]
    cached: KVEntries
    spoiled: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, attention_rank: _Optional[int] = ..., dropped: _Optional[bytes] = ..., evicted: _Optional[_Union[KVEntries, _Mapping]] = ..., loads: _Optional[_Iterable[_Union[KVLoad, _Mapping]]] = ..., cancelled_loads: _Optional[_Iterable[int]] = ..., cached: _Optional[_Union[KVEntries, _Mapping]] = ..., spoiled: _Optional[_Iterable[bytes]] = ...) -> None: ...

class KVQuery(_message.Message):
    __slots__ = ("id", "attention_rank", "names", "peer", "waits")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_RANK_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    id: int
    attention_rank: int
    names: _containers.RepeatedScalarFieldContainer[bytes]
    peer: _containers.RepeatedScalarFieldContainer[str]
    waits: bool
    def __init__(self, id: _Optional[int] = ..., attention_rank: _Optional[int] = ..., names: _Optional[_Iterable[bytes]] = ..., peer: _Optional[_Iterable[str]] = ..., waits: _Optional[bool] = ...) -> None: ...

class KVHoldings(_message.Message):
    __slots__ = ("id", "tiers", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    tiers: bytes
    error: str
    def __init__(self, id: _Optional[int] = ..., tiers: _Optional[bytes] = ..., error: _Optional[str] = ...) -> None: ...

class KVLoaded(_message.Message):
    __slots__ = ("id", "sources", "seconds", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    sources: bytes
    seconds: float
    error: str
    def __init__(self, id: _Optional[int] = ..., sources: _Optional[bytes] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...

class TierChanges(_message.Message):
    __slots__ = ("attention_rank", "hashes", "depths", "tiers")
    ATTENTION_RANK_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    DEPTHS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    attention_rank: int
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    depths: bytes
    tiers: bytes
    def __init__(self, attention_rank: _Optional[int] = ..., hashes: _Optional[_Iterable[bytes]] = ..., depths: _Optional[bytes] = ..., tiers: _Optional[bytes] = ...) -> None: ...

class TierUsage(_message.Message):
    __slots__ = ("host_blocks", "disk_blocks", "damaged_blocks", "disk_fault")
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_FAULT_FIELD_NUMBER: _ClassVar[int]
    host_blocks: int
    disk_blocks: int
    damaged_blocks: int
    disk_fault: str
    def __init__(self, host_blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ..., damaged_blocks: _Optional[int] = ..., disk_fault: _Optional[str] = ...) -> None: ...

class KVReport(_message.Message):
    __slots__ = ("inventory", "holdings", "loaded", "changes", "usage", "more_inventory")
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    MORE_INVENTORY_FIELD_NUMBER: _ClassVar[int]
    inventory: _containers.RepeatedCompositeFieldContainer[KVEntries]
    holdings: _containers.RepeatedCompositeFieldContainer[KVHoldings]
    loaded: _containers.RepeatedCompositeFieldContainer[KVLoaded]
    changes: _containers.RepeatedCompositeFieldContainer[TierChanges]
    usage: TierUsage
    more_inventory: bool
    def __init__(self, inventory: _Optional[_Iterable[_Union[KVEntries, _Mapping]]] = ..., holdings: _Optional[_Iterable[_Union[KVHoldings, _Mapping]]] = ..., loaded: _Optional[_Iterable[_Union[KVLoaded, _Mapping]]] = ..., changes: _Optional[_Iterable[_Union[TierChanges, _Mapping]]] = ..., usage: _Optional[_Union[TierUsage, _Mapping]] = ..., more_inventory: _Optional[bool] = ...) -> None: ...

class KVRates(_message.Message):
    __slots__ = ("compute", "host", "disk", "peer")
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    compute: float
    host: float
    disk: float
    peer: float
    def __init__(self, compute: _Optional[float] = ..., host: _Optional[float] = ..., disk: _Optional[float] = ..., peer: _Optional[float] = ...) -> None: ...

class RecordQuery(_message.Message):
    __slots__ = ("seconds", "steps")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    steps: int
    def __init__(self, seconds: _Optional[float] = ..., steps: _Optional[int] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("replicas", "plan_window", "cpu_share", "redis_fault", "draining", "departures")
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    PLAN_WINDOW_FIELD_NUMBER: _ClassVar[int]
    CPU_SHARE_FIELD_NUMBER: _ClassVar[int]
    REDIS_FAULT_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaRecord]
    plan_window: int
    cpu_share: float
    redis_fault: str
    draining: bool
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaRecord, _Mapping]]] = ..., plan_window: _Optional[int] = ..., cpu_share: _Optional[float] = ..., redis_fault: _Optional[str] = ..., draining: _Optional[bool] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("replica_id", "model", "lost", "reason", "lifetime", "age")
    REPLICA_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    replica_id: str
    model: str
    lost: bool
    reason: str
    lifetime: float
    age: float
    def __init__(self, replica_id: _Optional[str] = ..., model: _Optional[str] = ..., lost: _Optional[bool] = ..., reason: _Optional[str] = ..., lifetime: _Optional[float] = ..., age: _Optional[float] = ...) -> None: ...

class KVSummary(_message.Message):
    __slots__ = ("tokens", "pulls", "failed_pulls", "peer_error", "damaged_blocks", "usage")
    class TokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    FAILED_PULLS_FIELD_NUMBER: _ClassVar[int]
    PEER_ERROR_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.ScalarMap[str, int]
    pulls: int
    failed_pulls: int
    peer_error: str
    damaged_blocks: int
    usage: TierUsage
    def __init__(self, tokens: _Optional[_Mapping[str, int]] = ..., pulls: _Optional[int] = ..., failed_pulls: _Optional[int] = ..., peer_error: _Optional[str] = ..., damaged_blocks: _Optional[int] = ..., usage: _Optional[_Union[TierUsage, _Mapping]] = ...) -> None: ...

class ReplicaRecord(_message.Message):
    __slots__ = ("spec", "load", "cached_blocks", "age_seconds", "summary", "steps", "unanswered_seconds", "kv")
    class SummaryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    spec: Replica
    load: Load
    cached_blocks: int
    age_seconds: float
    summary: _containers.ScalarMap[str, float]
    steps: _containers.ScalarMap[str, bytes]
    unanswered_seconds: float
    kv: KVSummary
    def __init__(self, spec: _Optional[_Union[Replica, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., cached_blocks: _Optional[int] = ..., age_seconds: _Optional[float] = ..., summary: _Optional[_Mapping[str, float]] = ..., steps: _Optional[_Mapping[str, bytes]] = ..., unanswered_seconds: _Optional[float] = ..., kv: _Optional[_Union[KVSummary, _Mapping]] = ...) -> None: ...
