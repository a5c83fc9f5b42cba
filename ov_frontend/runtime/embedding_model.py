"""A loaded text encoder."""

from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import openvino as ov

from op_table.errors import InputError, UnsupportedError
from op_table.ggml import to_int
from ov_frontend import models
from ov_frontend.model_file import ModelFile
from ov_frontend.models.encoder import CLASSIFIER_LOGITS, HIDDEN_STATES, SENTENCE_EMBEDDING, Encoder
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.memory_budget import check_weights_fit, count_weight_bytes
from ov_frontend.runtime.backend.shape_buckets import resolve_encoder_context
from ov_frontend.runtime.base_text_model import BaseTextModel
from ov_frontend.runtime.pooling import EncoderPooler, create_pooling_error
from ov_frontend.runtime.runners.encoder import EncoderRunner


class EmbeddingModel(BaseTextModel):
    """Created by `load`. docs/embeddings.md describes it."""

    def __init__(self, model_file: ModelFile, compiler: Compiler, context: int | None) -> None:
        context = resolve_encoder_context(model_file.contents, compiler.device.static, context)
        encoder = models.build_encoder(model_file.contents, context)
        create_pooler = partial(create_encoder_pooler, encoder, model_file.path, compiler, context)
        super().__init__(model_file, compiler.device, encoder.n_vocab, context, create_pooler)
        self.n_embd = to_int(encoder.outputs[HIDDEN_STATES].ne[0])
        check_weights_fit(count_weight_bytes(encoder.build_graph()), self.path.name)
        reranks = CLASSIFIER_LOGITS in encoder.outputs or SENTENCE_EMBEDDING not in encoder.outputs
        self._default_pooler = self._reranker if reranks else self._embedder
        self._default_pooler.get_value()

    @property
    def compiled(self) -> ov.CompiledModel:
        return cast(EncoderPooler, self._default_pooler.get_value()).runner.models.compiled_models[0]

    def _reject_call(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path.name} is a text encoder: it can embed or rerank, but not generate or transcribe")

    generate = chat = stream = generate_many = sequence = tokenize_chat = transcribe = _reject_call

    def compute_perplexity(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path.name} is a text encoder; perplexity needs a decoder-only model")

    measure_perplexity = compute_perplexity


def create_encoder_pooler(
    encoder: Encoder, path: Path, compiler: Compiler, context: int, reranks: bool
) -> EncoderPooler:
    if (output := CLASSIFIER_LOGITS if reranks else SENTENCE_EMBEDDING) in encoder.outputs:
        return EncoderPooler(EncoderRunner(encoder.build_graph(output), compiler, context))
    if encoder.lacks_pooler:
        raise UnsupportedError(
            f"{path.name} has a classifier but lacks the pooler before it (cls.weight), so it would rank wrongly. "
            "llama.cpp's converter drops that layer; load the model's checkpoint instead"
        )
    raise create_pooling_error(path, reranks)
