"""Small random embedders and rerankers, saved by sentence-transformers, which is their reference.

`family` is "bert", "roberta", "xlm-roberta" or one of `checkpoints.FAMILIES`. Each folder has a
tokenizer with a token for each of `WORDS`, and for each letter and digit. `write_bare` also works
where sentence-transformers is not installed.
"""

import string
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from tests.support.checkpoints import FAMILIES, PLAIN, SIZES, edit_config, randomize

ENCODERS = ("bert", "roberta", "xlm-roberta")
WORDS = ["yes", "no", "the", "cat", "dog", "sat", "ran", "on", "mat", "query", "document", ":", "?"]
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "{{ m.role }} : {{ m.content }} </s> {% endif %}{% endfor %}yes ?"
)


def random_texts(*lengths, seed=0):
    """One of each of these numbers of words, which are as many tokens."""
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, length)) for length in lengths]


def write_embedder(folder, family="bert", *, mode=None, dense=(), normalize=True, **config):
    """`dense` has the arguments of each Dense module, after its `in_features`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import (
        Dense,
        Normalize,
        Pooling,
        Transformer,
    )

    write_bare(folder, family, **config)
    modules = [Transformer(str(folder))]
    mode = mode or ("mean" if family in ENCODERS else "lasttoken")
    modules.append(Pooling(modules[0].get_embedding_dimension(), mode))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for arguments in dense:
            modules.append(Dense(modules[-1].get_embedding_dimension(), **arguments))
    modules += [Normalize()] if normalize else []
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    if family == "qwen3":  # as Qwen3-Embedding was published
        edit_config(folder, architectures=["Qwen3ForCausalLM"])
    return Path(folder)


def write_reranker(folder, family="bert", *, by_tokens=False, **config):
    """With a classifier of one label, or `by_tokens`: a language model asked for yes or no."""
    from sentence_transformers import CrossEncoder

    if by_tokens:
        write_bare(folder, family, AutoModelForCausalLM, template=PAIR_TEMPLATE, **config)
    else:
        write_bare(folder, family, AutoModelForSequenceClassification, num_labels=1, **config)
    CrossEncoder(str(folder), device="cpu").save(str(folder), create_model_card=False)
    return Path(folder)


def write_bare(folder, family="bert", auto_class=AutoModel, *, seed=0, template=None, **config):
    """Only what transformers saves."""
    logging.disable_progress_bar()
    settings = SIZES | {"pad_token_id": 1} | FAMILIES.get(family, {}) | config
    if family in ENCODERS:
        del settings["num_key_value_heads"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class.from_config(AutoConfig.for_model(family, **deepcopy(settings)), **PLAIN)
        randomize(model)
    model.save_pretrained(folder)
    _tokenizer(family, template, settings["max_position_embeddings"] - 2).save_pretrained(folder)
    return Path(folder)


def _tokenizer(family, template, length):
    characters = string.ascii_letters + string.digits
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *WORDS, *characters]
    tokens += [f"##{each}" for each in string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single, pair = "$A </s>", "$A $B </s>"
    if family in ENCODERS:
        single = "<s> $A </s>"
        pair = f"{single} $B:1 </s>:1" if family == "bert" else f"{single} </s> $B </s>"
    special = [("<s>", 0), ("</s>", 2)]
    backend.post_processor = processors.TemplateProcessing(single, pair, special)
    types = ["token_type_ids"] if family == "bert" else []
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=length,
        model_input_names=["input_ids", *types, "attention_mask"],
        chat_template=template,
    )


def _exact():
    return {"dtype": torch.float32, "experts_implementation": "eager"}


def reference_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", model_kwargs=_exact())


def reference_reranker(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", model_kwargs=_exact())
