"""The pooling type and the output heads of embedding models and rerankers."""

from dataclasses import replace

from op_table import ggml
from op_table.ggml import Tensor
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.pooling import Pooling
from ov_frontend.models.blocks import linear
from ov_frontend.models.builder import Decoder
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.weights import Weights

_ACTIVATIONS = {"tanh": ggml.tanh, "gelu": ggml.gelu_erf, "silu": ggml.silu}
_UNSPECIFIED_POOLING = 2**32 - 1  # llama.cpp's -1, stored as uint32


def read_pooling_type(hparams: Hyperparameters) -> Pooling:
    if hparams.get_value("pooling_type", 0) == _UNSPECIFIED_POOLING:
        return Pooling.NONE
    return Pooling(hparams.get_choice("pooling_type", *map(int, Pooling)))


def build_classifier(x: Tensor, hparams: Hyperparameters, weights: Weights) -> Tensor:
    """Return one logit per label for each row of `x`."""
    if "cls.weight" in weights:
        activation = _ACTIVATIONS[hparams.get_choice("classifier.activation", *_ACTIVATIONS)]
        x = activation(linear(x, weights, "cls", x.ne[0]))
    return linear(x, weights, "cls.output", len(hparams.get_value("classifier.output_labels", [])) or None)


def replace_output_head(decoder: Decoder, file: GGUFFile, use_classifier: bool) -> Decoder:
    """Return a decoder that outputs the final hidden states, or the classifier's logits if `use_classifier`."""
    nodes = decoder.graph.nodes
    matmul_operands = (node.src for node in reversed(nodes) if node.op == "MUL_MAT")
    output = next(
        x for matrix, x in matmul_operands if matrix and x and matrix.name in ("output.weight", "token_embd.weight")
    )
    if use_classifier:
        hparams = Hyperparameters(file)
        # llama.cpp pools the last token for both values.
        hparams.get_choice("classifier.pooling_type", int(Pooling.LAST), int(Pooling.CLS))
        output = build_classifier(output, hparams, Weights(file))
    graph = Graph.of(output, writes=(node for node in nodes if node.is_compute_op and node.owner.is_leaf))
    return replace(decoder, graph=graph, n_vocab=ggml.to_int(output.ne[0]), draft_head=None)
