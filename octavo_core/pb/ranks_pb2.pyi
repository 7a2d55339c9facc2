from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankMessage(_message.Message):
    __slots__ = ("heartbeat", "failed", "lost", "node_hello", "start_ranks", "ready", "drain_seconds", "stop", "rank_hello", "store_port", "tokenizer", "replica", "plan", "result", "draft_seconds", "log", "adapter_call", "adapter_answer", "kv_call", "kv_report", "kv_left", "image_call", "image_answer", "has_peers")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    NODE_HELLO_FIELD_NUMBER: _ClassVar[int]
    START_RANKS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DRAIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    RANK_HELLO_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_CALL_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ANSWER_FIELD_NUMBER: _ClassVar[int]
    KV_CALL_FIELD_NUMBER: _ClassVar[int]
    KV_REPORT_FIELD_NUMBER: _ClassVar[int]
    KV_LEFT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_CALL_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ANSWER_FIELD_NUMBER: _ClassVar[int]
    HAS_PEERS_FIELD_NUMBER: _ClassVar[int]
    heartbeat: bool
    failed: str
    lost: str
    node_hello: NodeHello
    start_ranks: bool
    ready: bool
    drain_seconds: float
    stop: bool
    rank_hello: RankHello
    store_port: int
    tokenizer: bytes
    replica: bytes
    plan: bytes
    result: bytes
    draft_seconds: float
    log: LogRecord
    adapter_call: AdapterCall
    adapter_answer: AdapterAnswer
    kv_call: KVCall
    kv_report: bytes
    kv_left: bool
    image_call: ImageCall
    image_answer: ImageAnswer
    has_peers: bool
    def __init__(self, heartbeat: _Optional[bool] = ..., failed: _Optional[str] = ..., lost: _Optional[str] = ..., node_hello: _Optional[_Union[NodeHello, _Mapping]] = ..., start_ranks: _Optional[bool] = ..., ready: _Optional[bool] = ..., drain_seconds: _Optional[float] = ..., stop: _Optional[bool] = ..., rank_hello: _Optional[_Union[RankHello, _Mapping]] = ..., store_port: _Optional[int] = ..., tokenizer: _Optional[bytes] = ..., replica: _Optional[bytes] = ..., plan: _Optional[bytes] = ..., result: _Optional[bytes] = ..., draft_seconds: _Optional[float] = ..., log: _Optional[_Union[LogRecord, _Mapping]] = ..., adapter_call: _Optional[_Union[AdapterCall, _Mapping]] = ..., adapter_answer: _Optional[_Union[AdapterAnswer, _Mapping]] = ..., kv_call: _Optional[_Union[KVCall, _Mapping]] = ..., kv_report: _Optional[bytes] = ..., kv_left: _Optional[bool] = ..., image_call: _Optional[_Union[ImageCall, _Mapping]] = ..., image_answer: _Optional[_Union[ImageAnswer, _Mapping]] = ..., has_peers: _Optional[bool] = ...) -> None: ...

class NodeHello(_message.Message):
    __slots__ = ("node", "config")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    node: int
    config: str
    def __init__(self, node: _Optional[int] = ..., config: _Optional[str] = ...) -> None: ...

class RankHello(_message.Message):
    __slots__ = ("rank", "store_port")
    RANK_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    rank: int
    store_port: int
    def __init__(self, rank: _Optional[int] = ..., store_port: _Optional[int] = ...) -> None: ...

class AdapterCall(_message.Message):
    __slots__ = ("id", "read", "fetch", "drop", "trusted", "slot")
    ID_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    TRUSTED_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    id: int
    read: str
    fetch: str
    drop: str
    trusted: bool
    slot: int
    def __init__(self, id: _Optional[int] = ..., read: _Optional[str] = ..., fetch: _Optional[str] = ..., drop: _Optional[str] = ..., trusted: _Optional[bool] = ..., slot: _Optional[int] = ...) -> None: ...

class AdapterAnswer(_message.Message):
    __slots__ = ("id", "reply")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: bytes
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[bytes] = ...) -> None: ...

class ImageCall(_message.Message):
    __slots__ = ("id", "digest", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: int
    digest: bytes
    data: bytes
    def __init__(self, id: _Optional[int] = ..., digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class ImageAnswer(_message.Message):
    __slots__ = ("id", "reply")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: bytes
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[bytes] = ...) -> None: ...

class KVCall(_message.Message):
    __slots__ = ("attachment", "attach", "query", "leave")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    attach: bool
    query: bytes
    leave: KVLeave
    def __init__(self, attachment: _Optional[int] = ..., attach: _Optional[bool] = ..., query: _Optional[bytes] = ..., leave: _Optional[_Union[KVLeave, _Mapping]] = ...) -> None: ...

class KVLeave(_message.Message):
    __slots__ = ("seconds", "awaits_peers")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_PEERS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    awaits_peers: bool
    def __init__(self, seconds: _Optional[float] = ..., awaits_peers: _Optional[bool] = ...) -> None: ...

class LogRecord(_message.Message):
    __slots__ = ("logger", "level", "text")
    LOGGER_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    logger: str
    level: int
    text: str
    def __init__(self, logger: _Optional[str] = ..., level: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...
