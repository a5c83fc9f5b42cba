"""BERT, which is also the architecture of RoBERTa and XLM-RoBERTa files, and Nomic BERT."""

from collections.abc import Callable
from functools import partial

from op_table import ggml
from op_table.errors import UnsupportedError
from op_table.ggml import RopeMode, Tensor
from ov_frontend.models.attention import attention
from ov_frontend.models.blocks import build_gated_ffn, plain_ffn
from ov_frontend.models.encoder import TOKEN_TYPE_IDS, EncoderBuilder
from ov_frontend.models.inputs import N_ROWS
from ov_frontend.models.rope import Rope, rope
from ov_frontend.models.weights import Weights


def build_bert(builder: EncoderBuilder) -> Tensor:
    # The checkpoints use the exact GELU, which llama.cpp approximates.
    build_ffn = partial(plain_ffn, activation=ggml.gelu_erf)
    return _build_layers(builder, builder.embed() + builder.embed_positions(), None, build_ffn)


def build_nomic_bert(builder: EncoderBuilder) -> Tensor:
    return _build_layers(builder, builder.embed(), rope(builder, RopeMode.NEOX), build_gated_ffn)


def _build_layers(
    builder: EncoderBuilder, x: Tensor, rotary: Rope | None, build_ffn: Callable[[Tensor, Weights], Tensor]
) -> Tensor:
    hparams = builder.hparams
    if hparams.get_value("attention.causal", True):  # llama.cpp would apply a causal mask
        raise UnsupportedError(f"{hparams.file.path}: {hparams.prefix}attention.causal must be present and false")
    if type_embeddings := builder.weights.get_optional("token_types.weight", builder.n_embd, None):
        if type_embeddings.ne[1] != 1:  # a single type, as in RoBERTa, applies to both texts of a pair
            type_ids = ggml.reshape(ggml.new_tensor("i32", builder.batch_shape, TOKEN_TYPE_IDS), N_ROWS)
            type_embeddings = builder.to_batch_shape(ggml.get_rows(type_embeddings, type_ids))
        x = x + type_embeddings
    x = builder.layer_norm(x, builder.weights, "token_embd_norm")
    for weights in builder.layers():
        x = builder.layer_norm(x + attention(builder, x, weights, rotary), weights, "attn_output_norm")
        x = builder.layer_norm(x + build_ffn(x, weights), weights, "layer_output_norm")
    return x
