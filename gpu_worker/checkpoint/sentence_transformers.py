"""Reads the files that sentence-transformers keeps beside a model, in their old and new forms.

modules.json lists a `Transformer` and what its output goes through. Each has a folder for its
config, though the first may use the model's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from gpu_worker.checkpoint.config import Json, load_json, read_json
from gpu_worker.checkpoint.pooling_config import DenseConfig, Mode, NormalizeConfig, PoolingConfig
from octavo_core.api import checks
from octavo_core.api.limits import INT32_MAX
from octavo_core.errors import StartupError
from octavo_core.protocol.pooling import PoolingSpec, Task

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore", "Dropout")
_ACTIVATIONS = ("Identity", "Tanh", "GELU", "ReLU", "SiLU", "Sigmoid")
_OLD_MODE_KEYS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TOKENIZER_KEYS = ("model_max_length", "padding", "padding_side", "truncation", "trust_remote_code")
_UNSUPPORTED_KEYS = (
    "query_length",
    "document_length",
    "query_expansion",
    "tokenizer_name_or_path",
    "config_args",
    "config_kwargs",
)


class _Module(NamedTuple):
    kind: str
    folder: Path
    config: Json


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    name: str
    folder: Path
    settings: Json  # of the whole
    transformer: Json  # those of the first module
    modules: tuple[_Module, ...]  # the others

    @property
    def activation(self) -> str | None:
        """What a cross-encoder's score goes through, if these files say."""
        return self.settings.get("activation_fn")

    @property
    def tokenizer(self) -> Json:
        own = self.transformer
        return own.get("processor_kwargs") or own.get("tokenizer_args") or {}

    @property
    def max_length(self) -> int | None:
        return self.tokenizer.get("model_max_length") or self.transformer.get("max_seq_length")

    def refuse(self, what: str) -> StartupError:
        return StartupError(f"{self.name} {what}, which Octavo does not support.")


def open_saved(name: str, folder: Path) -> SavedModel | None:
    if not (folder / MODULES_FILE).is_file():
        return None
    settings = _optional(folder / _MODEL_FILE)
    kind = settings.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"{name} is a {kind}; Octavo gives one dense vector or one score.")
    first, *others = _read_modules(name, folder)
    if first.kind != "Transformer" or first.folder != folder:
        raise StartupError(f"The first module of {name} must be a Transformer in its own folder.")
    configs = map(read_json, sorted(folder.glob("sentence_*_config.json")))
    modules = tuple(module for module in others if module.kind != "Dropout")
    saved = SavedModel(
        name=name, folder=folder, settings=settings, transformer=next(configs, {}), modules=modules
    )
    for setting in _unsupported_settings(saved):
        raise saved.refuse(f"sets {setting} in sentence_bert_config.json")
    return saved


def _unsupported_settings(saved: SavedModel) -> Iterator[str]:
    """Those that would change the tokens or the model in a way that Octavo does not follow."""
    yield from filter(saved.transformer.get, _UNSUPPORTED_KEYS)
    processing = saved.transformer.get("processing_kwargs") or {}
    for part in (saved.tokenizer, processing.get("common"), processing.get("text")):
        yield from (key for key in part or () if key not in _TOKENIZER_KEYS)
    yield from {"max_length"}.intersection(processing.get("chat_template", ()))
    for modality in (saved.transformer.get("modality_config") or {}).values():
        if (output := modality["method_output_name"]) not in ("last_hidden_state", "logits"):
            yield f"the output {output}"


def _optional(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}


def _read_modules(name: str, folder: Path) -> list[_Module]:
    modules = []
    for entry in load_json(folder / MODULES_FILE):
        package, _, kind = entry["type"].rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or kind not in _KINDS:
            raise StartupError(
                f"{name} has the module {entry['type']}; Octavo supports only "
                f"sentence-transformers' {', '.join(_KINDS)}."
            )
        if (path := Path(entry["path"])).is_absolute() or ".." in path.parts:
            raise StartupError(f"{folder / MODULES_FILE} names a path outside its folder.")
        read = _optional if kind in ("Normalize", "Dropout") else read_json
        modules.append(_Module(kind, folder / path, read(folder / path / "config.json")))
    return modules


def read_pooling(saved: SavedModel, hidden_size: int, own_head: PoolingConfig) -> PoolingConfig:
    """`own_head` is how this model would score with a classifier among its weights."""
    made = saved.transformer.get("transformer_task", "feature-extraction")
    kinds = [module.kind for module in saved.modules]
    if made == "sequence-classification" and not kinds:
        pooling = own_head
    elif made in ("text-generation", "any-to-any") and kinds == ["LogitScore"]:
        config = saved.modules[0].config
        both = config["true_token_id"], config.get("false_token_id")
        tokens = tuple(int(each) for each in both if each is not None)
        pooling = replace(own_head, classifier=False, score_tokens=tokens)
    elif made == "feature-extraction" and kinds[:1] == ["Pooling"]:
        pooling = _pooled(saved, hidden_size)
    else:
        raise saved.refuse(f"has a Transformer for {made} before {', '.join(kinds) or 'nothing'}")
    return _with_text_settings(saved, pooling)


def _pooled(saved: SavedModel, hidden_size: int) -> PoolingConfig:
    first, *others = saved.modules
    modes = _modes(saved, first.config)
    layers, width = [_layer(saved, module) for module in others], hidden_size * len(modes)
    for dense in (layer for layer in layers if isinstance(layer, DenseConfig)):
        if dense.in_features != width:
            raise saved.refuse(f"gives {width} numbers to a Dense module of {dense.in_features}")
        width = dense.out_features
    scores = saved.settings.get("model_type") == "CrossEncoder"
    if scores and width != 1:
        raise saved.refuse(f"gives {width} scores for a pair")
    # sentence-transformers normalises before it cuts to `truncate_dim`, and the edge after.
    cut = min(width, _width(saved.settings, "truncate_dim", width))
    normalize = cut == width and not scores and layers[-1:] == [NormalizeConfig()]
    spec = PoolingSpec(
        task=Task.SCORE if scores else Task.EMBED, dimensions=cut, normalize=normalize
    )
    return PoolingConfig(spec=spec, modes=modes, layers=tuple(layers[:-1] if normalize else layers))


def _modes(saved: SavedModel, config: Json) -> tuple[Mode, ...]:
    if not config.get("include_prompt", True):
        raise saved.refuse("leaves its prompt out of the pooling (include_prompt is false)")
    old = [mode for key, mode in _OLD_MODE_KEYS.items() if config.get(key)]
    named: Any = config.get("pooling_mode") or old or "mean"
    modes: tuple[Any, ...] = (named,) if isinstance(named, str) else tuple(named)
    for mode in modes:
        if mode not in get_args(Mode):
            raise saved.refuse(f"has the pooling mode {mode!r}")
    return modes


def _layer(saved: SavedModel, module: _Module) -> DenseConfig | NormalizeConfig:
    config = module.config
    if module.kind not in ("Dense", "Normalize"):
        raise saved.refuse(f"has a {module.kind} module after its Pooling")
    ends = config.get("module_input_name"), config.get("module_output_name")
    for end in set(ends) - {None, "sentence_embedding", "scores"}:
        raise saved.refuse(f"has a {module.kind} module on {end}")
    if module.kind == "Normalize":
        return NormalizeConfig()
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise saved.refuse(f"has a Dense module with {activation}")
    return DenseConfig(
        file=module.folder / "model.safetensors",
        in_features=_width(config, "in_features"),
        out_features=_width(config, "out_features"),
        bias=config.get("bias", True),
        activation=activation.rpartition(".")[2],
        residual=config.get("use_residual", False),
    )


def _width(config: Json, key: str, default: int | None = None) -> int:
    if type(value := config.get(key) or default) is not int or not 0 < value <= INT32_MAX:
        raise ValueError(f"{key} must be a positive whole number, not {config.get(key)!r}")
    return value


def _with_text_settings(saved: SavedModel, pooling: PoolingConfig) -> PoolingConfig:
    name = saved.settings.get("default_prompt_name")
    prompt = (saved.settings["prompts"][name] or "") if name else ""
    templated = "message" in saved.transformer.get("modality_config", ())
    spec = replace(
        pooling.spec,
        lowercase=bool(saved.transformer.get("do_lower_case")),
        prompt=checks.text(f"prompts.{name}", prompt, INT32_MAX),
        pair_template=templated,
    )
    if not templated:
        return replace(pooling, spec=spec)
    variables = dict((saved.transformer.get("processing_kwargs") or {}).get("chat_template", {}))
    own = [file.stem for file in saved.folder.glob("additional_chat_templates/*.jinja")]
    if (template := variables.pop("chat_template", None)) not in (None, *own):
        raise saved.refuse("names a chat template that is not in additional_chat_templates")
    return replace(pooling, spec=spec, template=template, template_kwargs=variables)
