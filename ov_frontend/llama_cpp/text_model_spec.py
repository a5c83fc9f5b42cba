"""Decides whether a model's graphs come from llama.cpp, and creates the parts of such a model."""

import logging
from functools import partial
from typing import NoReturn

from op_table.errors import InputError, UnsupportedError
from ov_frontend import models
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.llama_cpp.library import INSTALL_HINT, find_library_directory
from ov_frontend.llama_cpp.llama import LlamaCppModel
from ov_frontend.llama_cpp.runner import LlamaCppRunner
from ov_frontend.model_file import ModelFile
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.runtime.backend.cache_quantization import require_float_cache
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.shape_buckets import resolve_token_limits
from ov_frontend.runtime.cache.serialization import compute_model_identity
from ov_frontend.runtime.text_model_spec import TextModelSpec

log = logging.getLogger(__name__)

# The values of `load`'s `graphs` option.
LLAMA_CPP = "llama.cpp"
BUILDERS = "builders"


def check_graphs_option(graphs: object) -> None:
    if graphs not in (None, BUILDERS, LLAMA_CPP):
        raise InputError(f"graphs must be {BUILDERS!r} or {LLAMA_CPP!r}, not {graphs!r}")


def has_builder(file: GGUFFile) -> bool:
    try:
        models.has_encoder(file)
    except UnsupportedError:
        return False
    return True


def uses_llama_cpp(file: GGUFFile, graphs: str | None) -> bool:
    """If `graphs` is None, llama.cpp is used only for an architecture without a builder."""
    if has_builder(file) or graphs:
        return graphs == LLAMA_CPP
    require_llama_cpp_for(file)
    log.warning("%s, so its graphs come from llama.cpp", _describe_missing_builder(file))
    return True


def require_llama_cpp_for(file: GGUFFile) -> None:
    if not find_library_directory():
        raise UnsupportedError(
            f"{file.path}: {_describe_missing_builder(file)}. llama.cpp may support it: {INSTALL_HINT}"
        )


def create_llama_cpp_spec(
    model_file: ModelFile, compiler: Compiler, context: int | None, chunk: int | None
) -> TextModelSpec:
    if compiler.device.static:
        raise UnsupportedError("llama.cpp's graphs have caches that grow, which an NPU or static=True cannot run")
    require_float_cache(compiler.device, f"{model_file.path.name} takes its graphs from llama.cpp")
    model = LlamaCppModel(model_file.path, model_file.adapters)
    limits = resolve_token_limits(
        Hyperparameters(model_file.contents).get_size("context_length"), False, context, chunk
    )

    def reject_pooling(reranks: bool) -> NoReturn:
        raise UnsupportedError(f"{model_file.path.name} takes its graphs from llama.cpp, and so cannot embed or rerank")

    # Its cache layout differs from a builder's, so neither can restore the other's saved sequences.
    identity = compute_model_identity(model_file.contents, (LLAMA_CPP,))
    create_runner = partial(LlamaCppRunner, model, compiler, limits)
    return TextModelSpec(model_file, model.n_vocab, limits, create_runner, reject_pooling, identity)


def _describe_missing_builder(file: GGUFFile) -> str:
    return f"the architecture {file.get_metadata('general.architecture', str)!r} has no builder"
