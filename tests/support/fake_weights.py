"""Builds layers at published sizes, from weights that are shapes alone."""

import torch

from gpu_worker.checkpoint.tensor_names import text_name
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.decoder_layer import DecoderLayer
from gpu_worker.quantization.unquantized import UnquantizedMethod


class FakeWeights(Weights):
    """Holds tensors of the `stored` shapes, or else any that are asked for."""

    def __init__(self, stored=None):
        super().__init__(torch.device("meta"), torch.bfloat16)
        self.stored = {text_name(name): tuple(shape) for name, shape in (stored or {}).items()}
        self.shapes = {}  # of those that were asked for

    @property
    def names(self):
        return self.stored.keys()

    def shape(self, name):
        return self.stored[name]

    def _view(self, name, shape, index):
        self.shapes[name] = shape
        return torch.ones(1) if shape == (1,) else self.empty(*shape)[index]

    def builder(self, config):
        place = {"ops": PortableOps(), "group": Group.single(), "max_context": 8}
        return LayerBuilder(config=config, weights=self, method=UnquantizedMethod(), **place)


def last_layers_shapes(config):
    weights = FakeWeights()
    DecoderLayer(weights.builder(config), "layer", config.layer(config.layers - 1))
    return {name.removeprefix("layer."): shape for name, shape in weights.shapes.items()}
