"""Factories for the parts that differ between language models. `TextModel` composes them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from op_table.ggml.graph import Graph
from ov_frontend import models
from ov_frontend.model_file import ModelFile
from ov_frontend.models.architectures.t5 import T5
from ov_frontend.models.builder import BatchLayout, Decoder
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.inputs import DecoderVariant
from ov_frontend.models.pooling import read_pooling_type, replace_output_head
from ov_frontend.runtime.backend.cache_quantization import check_cache_shapes, require_float_cache
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.memory_budget import check_weights_fit, count_weight_bytes
from ov_frontend.runtime.backend.precision import get_compute_type
from ov_frontend.runtime.backend.shape_buckets import (
    TokenLimits,
    limit_chunk_for_experts,
    resolve_encoder_context,
    resolve_token_limits,
    warn_if_context_exceeds,
)
from ov_frontend.runtime.base_text_model import PoolerFactory
from ov_frontend.runtime.cache.serialization import ModelIdentity, compute_model_identity
from ov_frontend.runtime.embedding_model import create_encoder_pooler
from ov_frontend.runtime.pooling import DecoderPooler, select_decoder_pooling
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.runners.paged import PagedRunner
from ov_frontend.runtime.runners.prepared_decoder import DecoderFactory, DecoderVariants
from ov_frontend.runtime.runners.stateless import StatelessRunner
from ov_frontend.runtime.runners.step_models import ConvertedModels
from ov_frontend.runtime.runners.t5 import T5Runner
from ov_frontend.translate.signatures.paged import can_page_attention


@dataclass(frozen=True)
class TextModelSpec:
    model_file: ModelFile
    n_vocab: int
    limits: TokenLimits
    create_runner: Callable[[], DecoderRunner]
    create_pooler: PoolerFactory
    identity: ModelIdentity | None = None  # for saved sequences; None for an encoder-decoder, which has none
    decoder_start_token_id: int | None = None  # None unless it is an encoder-decoder
    is_for_embeddings: bool = False  # then it may never generate, so its runner is compiled on first use


def create_decoder_spec(
    model_file: ModelFile, compiler: Compiler, context: int | None, chunk: int | None
) -> TextModelSpec:
    file = model_file.contents
    target = compiler.device.target
    limits = resolve_token_limits(models.read_trained_context(file), compiler.device.static, context, chunk)
    layout = BatchLayout.PAGED if target.supports_paged_attention else BatchLayout.PADDED
    decoder = models.build_decoder(file, layout, limits.context)
    if layout is BatchLayout.PAGED and not can_page_attention(decoder):
        layout = BatchLayout.PADDED
        decoder = models.build_decoder(file, layout, limits.context)
    if layout is not BatchLayout.PAGED:
        require_float_cache(compiler.device, f"it needs paged attention, which cannot run {model_file.path.name}")
    check_cache_shapes(compiler.device, decoder.graph, model_file.path.name)
    compiler = compiler.select_matmuls(decoder.graph)
    if chunk is None and target.supports_grouped_matmul and not compiler.device.target.instruction_set:
        limits = limits._replace(chunk=limit_chunk_for_experts(decoder.graph, limits.chunk))
    warn_if_context_exceeds(limits.context, decoder.trained_context)

    def build_variant(variant: DecoderVariant) -> Decoder:
        return models.build_decoder(file, layout, limits.context, variant) if any(variant) else decoder

    def create_runner(build_decoder: DecoderFactory) -> DecoderRunner:
        decoders = DecoderVariants(build_decoder, compiler)
        return (
            PagedRunner(decoders, compiler)
            if layout is BatchLayout.PAGED
            else StatelessRunner(ConvertedModels(decoders, compiler, limits), compiler)
        )

    def create_pooler(reranks: bool) -> DecoderPooler:
        pooling = select_decoder_pooling(file, reranks)
        runner = create_runner(lambda variant: replace_output_head(build_variant(variant), file, reranks))
        return DecoderPooler(runner, pooling, limits.chunk)

    return TextModelSpec(
        model_file,
        decoder.n_vocab,
        limits,
        partial(create_runner, build_variant),
        create_pooler,
        compute_model_identity(file, decoder.cache_variant),
        is_for_embeddings=bool(read_pooling_type(Hyperparameters(file))),
    )


def create_t5_spec(model_file: ModelFile, compiler: Compiler, context: int | None) -> TextModelSpec:
    """The prompt and the reply may each be as long as the context."""
    context = resolve_encoder_context(model_file.contents, compiler.device.static, context)
    t5 = T5(model_file.contents, context, get_compute_type(compiler.device))
    check_weights_fit(count_weight_bytes(Graph.of(*t5.cross_kv.outputs, *t5.decoder.outputs)), model_file.path.name)
    return TextModelSpec(
        model_file,
        t5.encoder.n_vocab,
        TokenLimits(context, chunk=sys.maxsize),  # the decoder takes one token at a time, so a step needs no limit
        partial(T5Runner, t5, compiler, context),
        partial(create_encoder_pooler, t5.encoder, model_file.path, compiler, context),
        decoder_start_token_id=t5.decoder_start_token_id,
    )
