"""Tiny encoders with random weights."""

import numpy as np

from tests.support.tiny_models import N_VOCAB, write_model

# Values of the GGUF key `pooling_type`.
MEAN = 1
CLS = 2
LAST = 3
RANK = 4

N_EMBD = 64
CONTEXT_LENGTH = 200
ADD_BOS_AND_EOS = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
TEXTS = ["hello", "a", "Two words, or a few more than two.", "naïve café", "b", "long " * 30 + "end", "1234 abc"]


def create_random_tensors(shapes, type_name="f32"):
    rng = np.random.default_rng(0)

    def create_values(name, shape):
        noise = rng.standard_normal(shape)
        if len(shape) == 1:
            return noise / 10 + name.endswith("weight")
        return noise if "rel_b" in name else (noise / shape[1] ** 0.5, type_name)

    return {name: create_values(name, shape) for name, shape in shapes.items()}


def _get_layer_shapes(matrices, norms, biased_names):
    shapes = {f"{name}.weight": shape for name, shape in (matrices | dict.fromkeys(norms, (N_EMBD,))).items()}
    return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in biased_names}


def _repeat_layer(layer, layer_count, prefix=""):
    return {f"{prefix}blk.{index}.{name}": shape for index in range(layer_count) for name, shape in layer.items()}


def _write_encoder(path, architecture, settings, metadata, tensors):
    sizes = {"block_count": 2, "context_length": CONTEXT_LENGTH, "embedding_length": N_EMBD, "feed_forward_length": 96}
    hyperparameters = sizes | {"attention.head_count": 4} | settings
    return write_model(path, architecture, hyperparameters, tensors, metadata)


def create_bert_tensors(architecture="bert", n_types=2, n_labels=0, type_name="f32"):
    square = (N_EMBD, N_EMBD)
    norms = ["attn_output_norm", "layer_output_norm"]
    matrices = {"attn_output": square, "ffn_up": (96, N_EMBD), "ffn_down": (N_EMBD, 96)}
    shapes = {"token_embd.weight": (N_VOCAB, N_EMBD)} | _get_layer_shapes({}, ["token_embd_norm"], ["token_embd_norm"])
    if architecture == "bert":
        matrices |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), square)
        shapes |= {"position_embd.weight": (CONTEXT_LENGTH, N_EMBD)}
    else:
        matrices |= {"attn_qkv": (3 * N_EMBD, N_EMBD), "ffn_gate": (96, N_EMBD)}
    shapes |= _repeat_layer(
        _get_layer_shapes(matrices, norms, [*norms, *matrices] if architecture == "bert" else norms), 2
    )
    if n_labels:
        shapes |= _get_layer_shapes({"cls": square, "cls.output": (n_labels, N_EMBD)}, [], ["cls", "cls.output"])
    return create_random_tensors(shapes, type_name) | create_random_tensors({"token_types.weight": (n_types, N_EMBD)})


def write_bert(path, architecture="bert", settings=None, tensors=None, **options):
    """Write a tiny BERT to `path`. An entry of `settings` or `tensors` that is None is omitted."""
    hyperparameters = {"attention.causal": False, "attention.layer_norm_epsilon": 1e-5, "pooling_type": MEAN} | (
        settings or {}
    )
    metadata = ADD_BOS_AND_EOS | {"tokenizer.ggml.token_type_count": options.get("n_types", 2)}
    return _write_encoder(
        path, architecture, hyperparameters, metadata, create_bert_tensors(architecture, **options) | (tensors or {})
    )


def write_t5(path, architecture="t5", gated=True, settings=None, tensors=None, type_name="f32"):
    """Write a tiny T5 to `path`. As in Flan-T5, the total head size is smaller than the embedding length."""
    ffn = {"ffn_up": (96, N_EMBD), "ffn_down": (N_EMBD, 96)} | ({"ffn_gate": (96, N_EMBD)} if gated else {})

    def get_attention_shapes(name):
        return {f"{name}_{part}": (32, N_EMBD) for part in "qkv"} | {f"{name}_o": (N_EMBD, 32)}

    def get_stack_shapes(prefix, layer_count, *attention_names):
        matrices = ffn | {
            name: shape
            for attention_name in attention_names
            for name, shape in get_attention_shapes(attention_name).items()
        }
        layers = _repeat_layer(
            _get_layer_shapes(
                matrices, ["ffn_norm", *(f"{attention_name}_norm" for attention_name in attention_names)], []
            ),
            layer_count,
            prefix,
        )
        return layers | {f"{prefix}blk.0.attn_rel_b.weight": (32, 4), f"{prefix}output_norm.weight": (N_EMBD,)}

    shapes = {"token_embd.weight": (N_VOCAB, N_EMBD)} | get_stack_shapes("enc.", 3, "attn")
    hyperparameters = {"attention.key_length": 8, "attention.value_length": 8, "attention.relative_buckets_count": 32}
    hyperparameters |= {"attention.layer_norm_rms_epsilon": 1e-6, "block_count": 3}
    if architecture == "t5":
        shapes |= get_stack_shapes("dec.", 2, "attn", "cross_attn") | {"output.weight": (N_VOCAB, N_EMBD)}
        hyperparameters |= {"decoder_block_count": 2, "decoder_start_token_id": 0}
    metadata = {"tokenizer.ggml.add_eos_token": True}
    return _write_encoder(
        path,
        architecture,
        hyperparameters | (settings or {}),
        metadata,
        create_random_tensors(shapes, type_name) | (tensors or {}),
    )


def compute_cosine_similarities(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
