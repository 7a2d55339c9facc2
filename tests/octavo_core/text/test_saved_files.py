"""A model whose text files an editor has saved again is the same model."""

import base64
import json
import shutil

import pytest

from octavo import LLM, SamplingParams
from octavo_core.text.tokenizer import bundle_tokenizer
from tests.support.checkpoints import write_checkpoint
from tests.support.texts import write_sentencepiece
from tests.support.vision_checkpoints import picture, user, write_vision_checkpoint

TEMPLATE = "{{ messages[0].content }}\né\n"
LETTERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "ab", "é"]
KIMI = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
FILES = {
    "tokenizer.json": {
        "config.json": '{"model_type": "llama"}',
        "special_tokens_map.json": '{"pad_token": "<unk>"}',
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": TEMPLATE,
    },
    "merges.txt": {
        "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}',
        "vocab.json": json.dumps({token: at for at, token in enumerate(LETTERS)}),
        "merges.txt": "#version: 0.2\na b\n",
    },
    "tiktoken.model": {
        "tokenizer_config.json": json.dumps(KIMI),
        "chat_template.jinja": TEMPLATE,
        "tiktoken.model": "".join(
            f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)
        ),
    },
}


def save_again(folder, encoding):
    for path in filter(lambda path: path.suffix not in ("", ".safetensors"), folder.rglob("*")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", FILES)
def test_a_tokenizer_is_the_same_in_any_encoding(tmp_path, kind, encoding):
    (tmp_path / "additional_chat_templates").mkdir()
    if kind == "tokenizer.json":
        write_sentencepiece(tmp_path)
    for name, text in FILES[kind].items():
        (tmp_path / name).write_text(text, "utf-8")
    clean = bundle_tokenizer(tmp_path)
    assert clean and bundle_tokenizer(save_again(tmp_path, encoding)) == clean


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["native", "transformers", "images"])
def test_a_model_with_byte_order_marks_gives_the_same_reply(tmp_path, kind):
    if kind == "images":
        clean = write_vision_checkpoint(tmp_path / "clean", "qwen3_vl")
    else:
        family, tokenizer = "llama" if kind == "native" else "olmo2", write_sentencepiece(tmp_path)
        options = {"tokenizer": tokenizer, "shard_size": "200KB", "vocab_size": 300}
        clean = write_checkpoint(tmp_path / "clean", family, **options)
    marked = save_again(shutil.copytree(clean, tmp_path / "marked"), "utf-8-sig")
    message = (
        user(picture(32, 32), "hello") if kind == "images" else {"role": "user", "content": "hello"}
    )

    def reply(folder):
        with LLM(str(folder), device="cpu", num_gpu_blocks_override=64, kernel_check="off") as llm:
            [result] = llm.chat([message], SamplingParams(temperature=0, max_tokens=4))
            return (
                result.prompt_token_ids,
                result.outputs[0].token_ids,
                llm.get_tokenizer()("hello"),
            )

    assert reply(marked) == reply(clean)
