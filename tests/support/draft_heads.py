"""Small random draft heads, references for their logits, and a way to see Octavo's.

A reference has `logits(text, drafts)`: the head's logits for the token after `text` and `drafts`,
when the model has read all of `text` but its last token. It keeps no cache.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import (
    PLAIN,
    SIZES,
    edit_weights,
    randomize,
    reference_model,
    write_checkpoint,
)

HIDDEN, VOCAB = SIZES["hidden_size"], SIZES["vocab_size"]
# Published names: the two norms, the projection and the final norm.
DEEPSEEK_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def write_with_mtp(folder, family, write=write_checkpoint, **config):
    """A checkpoint with a multi-token head. Its layer is taken from another random model."""
    write(folder, family, **config)
    with tempfile.TemporaryDirectory() as other:
        donor = load_file(write(other, family, seed=1, **config) / "model.safetensors")
    layers = [re.match(r"(.*layers\.(\d+)\.)self_attn\.o_proj", name) for name in donor]
    source, index = max((each.groups() for each in layers if each), key=lambda each: int(each[1]))
    if family.startswith("qwen"):
        prefix, layer, names, centre = "mtp.", "mtp.layers.0.", QWEN_NAMES, 0
    else:
        prefix = layer = f"model.layers.{int(index) + 1}."
        names, centre = DEEPSEEK_NAMES, 1
    head = {n.replace(source, layer): t.clone() for n, t in donor.items() if n.startswith(source)}
    if family == "qwen3_5_moe":  # the one layout that transformers reads there
        _stack_experts(head, f"{layer}mlp.experts")
    generator = torch.Generator().manual_seed(2)
    for name in names:
        weight = centre + 0.2 * torch.randn(HIDDEN, generator=generator)
        if name in ("eh_proj", "fc"):
            weight = torch.randn(HIDDEN, 2 * HIDDEN, generator=generator) * HIDDEN**-0.5
        head[f"{prefix}{name}.weight"] = weight
    if names is DEEPSEEK_NAMES:  # published with copies of the model's, which nothing should read
        for name in ("embed_tokens", "shared_head.head"):
            head[f"{prefix}{name}.weight"] = torch.zeros(config.get("vocab_size", VOCAB), HIDDEN)
    edit_weights(folder, add=head)
    return Path(folder)


def _stack_experts(tensors, name):
    count = sum(each.startswith(name) for each in tensors) // 3
    gate, up, down = (
        torch.stack([tensors.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    tensors |= {f"{name}.gate_up_proj": torch.cat([gate, up], dim=1), f"{name}.down_proj": down}


class MTPReference:
    """transformers' own multi-token layer, which reads the checkpoint by its own names."""

    def __init__(self, folder):
        self.model = model = reference_model(folder)
        config, layers = model.config.get_text_config(), model.get_decoder().layers
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        if getattr(config, "mlp_layer_types", None):
            config.mtp_mlp_layer_types = config.mlp_layer_types[-1:]
        # It has the published models' layer numbers, and copies the classes of the last layer.
        model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{len(layers)}\."]
        layers.append([layer for layer in layers if hasattr(layer, "self_attn")][-1])
        self._head = MtpModel.from_pretrained(model).eval()
        del layers[-1]

    @torch.inference_mode()
    def logits(self, text, drafts):
        read = self.model.get_decoder()(torch.tensor([text[:-1]]), use_cache=False)
        hidden = read.last_hidden_state
        for count in range(len(drafts) + 1):
            ids = torch.tensor([text[1:] + drafts[:count]])
            positions = torch.arange(1, 1 + ids.shape[1])[None]
            output = self._head.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            hidden = torch.cat([hidden, output], dim=1)
        return self.model.lm_head(output)[0, 0]


def eagle3_layers(**changes):
    """Its heads differ from the model's, and it was trained on a far shorter context."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 16}
    return SIZES | sizes | changes


def draft_vocabulary(size):
    """The model's ids of a reduced vocabulary. It has the two that the journeys sample from."""
    order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(3)).tolist()
    return torch.tensor(sorted(list(dict.fromkeys([5, 77, *order]))[:size]))


def write_eagle3(folder, layers=None, embedding=True, **options):
    """By our own hand, for quick tests. A slow one has the `speculators` library write it."""
    layers = eagle3_layers(**layers or {})
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layers}
    config |= {"draft_vocab_size": 100, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]} | options
    size = config["draft_vocab_size"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(4)
        randomize(head := _eagle3_modules(config))
    tensors = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    if size < VOCAB:
        tensors["d2t"] = draft_vocabulary(size) - torch.arange(size)
    if not embedding:
        del tensors["embed_tokens.weight"]
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder) / "model.safetensors")
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)


def _eagle3_modules(config):
    head = AutoModel.from_config(
        AutoConfig.for_model(**config["transformer_layer_config"]), **PLAIN
    )
    first, inputs = head.layers[0], len(config["eagle_aux_hidden_state_layer_ids"]) * HIDDEN
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(first.self_attn, name).out_features
        setattr(first.self_attn, name, torch.nn.Linear(2 * HIDDEN, outputs, bias=False))
    first.hidden_norm = type(head.norm)(HIDDEN)
    head.fc = torch.nn.Linear(inputs, HIDDEN, bias=False)
    head.lm_head = torch.nn.Linear(HIDDEN, config["draft_vocab_size"], bias=False)
    return head.eval()


@torch.inference_mode()
def residual_streams(model, text, layers):
    """Side by side. transformers' last hidden state is from after the final norm."""
    final = []
    hook = model.get_decoder().norm.register_forward_pre_hook(lambda _, given: final.extend(given))
    states = model(torch.tensor([text]), output_hidden_states=True, use_cache=False).hidden_states
    hook.remove()
    return torch.cat([[*states[:-1], *final][layer] for layer in layers], dim=-1)


def spread(logits, differences):
    """Logits over a reduced vocabulary, at the model's ids."""
    if differences is None:
        return logits
    return torch.full((VOCAB,), -torch.inf).index_copy(
        0, differences + torch.arange(len(logits)), logits
    )


class Eagle3Reference:
    """Made of transformers' modules, for a head of one layer that sets none of the norm options."""

    def __init__(self, folder, model):
        config = json.loads((Path(folder) / "config.json").read_text())
        tensors = load_file(Path(folder) / "model.safetensors")
        tensors.setdefault("embed_tokens.weight", model.get_input_embeddings().weight)
        self._differences = tensors.pop("d2t", None)
        self._head, self._layers = (
            _eagle3_modules(config),
            config["eagle_aux_hidden_state_layer_ids"],
        )
        self._head.load_state_dict(tensors)
        self.model = model

    @torch.inference_mode()
    def logits(self, text, drafts):
        head, layer = self._head, self._head.layers[0]
        hidden = head.fc(residual_streams(self.model, text[:-1], self._layers))
        for count in range(len(drafts) + 1):
            embedded = head.embed_tokens(torch.tensor([text[1:] + drafts[:count]]))
            length = embedded.shape[1]
            attended, _ = layer.self_attn(
                torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(hidden)], dim=-1),
                position_embeddings=head.rotary_emb(hidden, torch.arange(length)[None]),
                attention_mask=torch.full((length, length), -torch.inf).triu(1),
            )
            output = (hidden + attended)[:, -1:]
            output = output + layer.mlp(layer.post_attention_layernorm(output))
            hidden = torch.cat([hidden, output], dim=1)
        return spread(head.lm_head(head.norm(output))[0, 0], self._differences)


class DraftPass(NamedTuple):
    text: list
    drafts: list  # before this one
    logits: torch.Tensor


def watch_drafts(runner, monkeypatch):
    """Returns a list that gains each row of each pass that drafts. Its settings must bias none."""
    seen, table = [], runner.request_table
    model_forward = runner.speculator.drafter.model_forward
    prepare = model_forward.prepare

    def run(run_step, rows):
        table.ops.apply_writes(table.memory, table.inputs.writes)
        known = [(int(table.computed[row]) + 1, int(table.drafted[row])) for row in rows]
        output = run_step()
        for row, (length, drafts), logits in zip(rows, known, output.logits, strict=False):
            tokens = table.tokens[row, : length + drafts].tolist()
            seen.append(DraftPass(tokens[:length], tokens[length:], logits.cpu().clone()))
        return output

    def watched(layout, *args, **kwargs):
        run_step = prepare(layout, *args, **kwargs)
        return lambda: run(run_step, layout.requests[0, :-1].tolist())

    monkeypatch.setattr(model_forward, "prepare", watched)
    return seen


def assert_drafts_match(passes, reference, most=12):
    """Compares an even spread of them, and the last of each depth."""
    last = {len(each.drafts): each for each in passes}
    for text, drafts, logits in [*passes[:: -(-len(passes) // most)], *last.values()]:
        torch.testing.assert_close(logits, reference.logits(text, drafts), atol=5e-4, rtol=1e-4)
