"""Graph builders, which convert a GGUF model to a ggml graph."""

import logging
from collections.abc import Callable

from op_table.errors import FormatError, UnsupportedError
from op_table.ggml import Tensor
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.architectures import (
    bert,
    cohere,
    deepseek,
    falcon_h1,
    gemma,
    gemma4,
    glm,
    gpt,
    gpt_oss,
    granite,
    hunyuan,
    jamba,
    lfm,
    llama,
    llama4,
    mamba,
    mistral,
    nemotron_h,
    olmo,
    phi,
    qwen35,
    t5,
)
from ov_frontend.models.builder import BatchLayout, Builder, Decoder
from ov_frontend.models.draft_head import DraftHeadBuilder
from ov_frontend.models.encoder import Encoder, EncoderBuilder
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.inputs import DEFAULT_VARIANT, DecoderVariant

log = logging.getLogger(__name__)

FAMILIES: dict[str, Callable[[Builder], Tensor]] = {
    "llama": llama.build_llama,
    "llama4": llama4.build_llama4,
    "mistral3": mistral.build_mistral3,
    "mistral4": deepseek.build_mistral4,
    "qwen2": llama.build_qwen2,
    "qwen2moe": llama.build_qwen2moe,
    "qwen2vl": llama.build_qwen2vl,
    "qwen3": llama.build_qwen3,
    "qwen3moe": llama.build_qwen3,
    "qwen3vl": llama.build_qwen3vl,
    "qwen3vlmoe": llama.build_qwen3vl,
    "gemma": gemma.build_gemma,
    "gemma2": gemma.build_gemma2,
    "gemma3": gemma.build_gemma3,
    "gemma4": gemma4.build_gemma4,
    "phi2": phi.build_phi2,
    "phi3": phi.build_phi3,
    "phimoe": phi.build_phi3,
    "gpt2": gpt.build_gpt2,
    "gptneox": gpt.build_gptneox,
    "starcoder2": gpt.build_starcoder2,
    "bloom": gpt.build_bloom,
    "mpt": gpt.build_mpt,
    "gpt-oss": gpt_oss.build_gpt_oss,
    "deepseek2": deepseek.build_deepseek2,
    "glm4": glm.build_glm4,
    "glm4moe": llama.build_glm4moe,
    "granite": granite.build_granite,
    "granitemoe": granite.build_granite_moe,
    "smollm3": llama.build_smollm3,
    "olmo2": olmo.build_olmo2,
    "olmoe": olmo.build_olmoe,
    "command-r": cohere.build_command_r,
    "cohere2": cohere.build_cohere2,
    "stablelm": cohere.build_stablelm,
    "hunyuan-dense": hunyuan.build_hunyuan,
    "hunyuan_vl": hunyuan.build_hunyuan_vl,
    "ernie4_5": llama.build_ernie4_5,
    "ernie4_5-moe": llama.build_ernie4_5,
    "seed_oss": llama.build_seed_oss,
    "mamba": mamba.build_mamba,
    "mamba2": mamba.build_mamba2,
    "jamba": jamba.build_jamba,
    "falcon-h1": falcon_h1.build_falcon_h1,
    "granitehybrid": granite.build_granite_hybrid,
    "nemotron_h": nemotron_h.build_nemotron_h,
    "nemotron_h_moe": nemotron_h.build_nemotron_h,
    "lfm2": lfm.build_lfm2,
    "lfm2moe": lfm.build_lfm2moe,
    "lfm3": lfm.build_lfm3,
    "qwen35": qwen35.build_qwen35,
    "qwen35moe": qwen35.build_qwen35,
    "qwen3next": qwen35.build_qwen3next,
}

# The families whose files may have a multi-token prediction layer. Each function takes a DraftHeadBuilder.
DRAFT_HEADS: dict[str, Callable[[Builder], Tensor]] = {
    **{name: FAMILIES[name] for name in ("deepseek2", "glm4", "glm4moe", "qwen35", "qwen35moe", "qwen3next")},
    "nemotron_h_moe": nemotron_h.build_nemotron_h_draft_head,
}

ENCODERS: dict[str, Callable[[EncoderBuilder], Tensor]] = {
    "bert": bert.build_bert,
    "nomic-bert": bert.build_nomic_bert,
    "t5encoder": t5.build_t5_encoder,
}

# Descriptions of GGUF files that are not models, by `general.type` or `general.architecture`.
_AUXILIARY_FILE_TYPES = {
    "adapter": "a LoRA adapter",
    "clip": "a vision or audio projector (mmproj)",
    "mmproj": "a vision or audio projector (mmproj)",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}


def build_decoder(
    file: GGUFFile,
    layout: BatchLayout = BatchLayout.EXPORT,
    context: int | None = None,
    variant: DecoderVariant = DEFAULT_VARIANT,
) -> Decoder:
    """Build a decoder without reading any matrix. `context` is the max sequence length, by default the trained one."""
    build_family = _get_family(file)
    draft_head = _build_draft_head(file, context) if layout is BatchLayout.PAGED else None
    builder = Builder(file, layout, context, variant, draft_head)
    return builder.finalize_decoder(build_family(builder))


def read_trained_context(file: GGUFFile) -> int:
    _get_family(file)  # for a file that is not a decoder, this error is clearer than a missing key
    return Hyperparameters(file).get_size("context_length")


def has_encoder(file: GGUFFile) -> bool:
    """Return whether `file` needs `build_encoder` or `t5.T5` instead of `build_decoder`."""
    return _read_architecture(file) not in FAMILIES


def is_t5(file: GGUFFile) -> bool:
    return _read_architecture(file) == "t5"


def build_encoder(file: GGUFFile, context: int | None = None) -> Encoder:
    builder = EncoderBuilder(file, context)
    return builder.finalize_encoder(ENCODERS[_read_architecture(file)](builder))


def _build_draft_head(file: GGUFFile, context: int | None) -> Decoder | None:
    """Return None if the file has no usable multi-token prediction layer, which the main model does not need."""
    build_head = DRAFT_HEADS.get(_read_architecture(file))
    if not build_head or not Hyperparameters(file).get_size("nextn_predict_layers", 0, minimum=0):
        return None
    try:
        builder = DraftHeadBuilder(file, context)
        return builder.finalize_decoder(build_head(builder))
    except (FormatError, UnsupportedError) as error:
        log.info("the multi-token prediction layer is skipped: %s", error)
        return None


def _get_family(file: GGUFFile) -> Callable[[Builder], Tensor]:
    if has_encoder(file):
        raise UnsupportedError(f"{file.path} has a text encoder; this operation supports only decoder-only models")
    return FAMILIES[_read_architecture(file)]


def _read_architecture(file: GGUFFile) -> str:
    for key in ("general.type", "general.architecture"):
        if description := _AUXILIARY_FILE_TYPES.get(file.get_metadata(key, str, "")):
            raise FormatError(f"{file.path} is {description}, not a model; pass the path of its base model")
    architecture = file.get_metadata("general.architecture", str)
    supported = [*FAMILIES, *ENCODERS, "t5"]
    if architecture not in supported:
        raise UnsupportedError(
            f"{file.path}: the architecture {architecture!r} is not supported; expected one of {', '.join(supported)}"
        )
    return architecture
