"""The methods that embedding models and language models share: tokenization, `embed` and `rerank`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import InputError
from ov_frontend.model_file import ModelFile
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.cache.base import get_common_prefix_length
from ov_frontend.runtime.model import Model
from ov_frontend.runtime.pooling import Pooler, TokenizedText
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.validation import validate_token_ids
from ov_frontend.text.tokenizer import Tokenizer

# Compiles the reranking pooler if its argument is true, or else the embedding pooler. Raises if the model has none.
type PoolerFactory = Callable[[bool], Pooler]


class BaseTextModel(Model):
    def __init__(
        self, model_file: ModelFile, device: Device, n_vocab: int, context: int, create_pooler: PoolerFactory
    ) -> None:
        super().__init__(model_file, device)
        self.n_vocab = n_vocab
        self.context = context
        self._tokenizer = self._add_resource(partial(Tokenizer, model_file.contents))
        self._embedder = self._add_resource(partial(create_pooler, False), is_lazy=True)
        self._reranker = self._add_resource(partial(create_pooler, True), is_lazy=True)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.get_value()

    def tokenize(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        return self.tokenizer.tokenize(text, add_special, parse_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.detokenize(ids)

    def embed(
        self, texts: str | Iterable[str | Iterable[int]], normalize: bool = True, *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Return [len(texts), n_embd], or one vector for a single str. A text may also be a list of token ids.

        A text that is longer than the context raises InputError, unless `truncate` is true.
        """
        if isinstance(texts, str):
            return self.embed([texts], normalize, truncate=truncate)[0]
        tokenizer = self.tokenizer

        def tokenize_text(text: Any) -> TokenizedText:
            is_ids = isinstance(text, list | tuple | np.ndarray)
            return TokenizedText(list(text) if is_ids else tokenizer.tokenize(text, parse_special=True))

        vectors = _compute_rows(self._embedder, self._tokenize_texts("texts", texts, tokenize_text, truncate))
        if normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(np.finfo("f4").tiny)
        return vectors

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Return a score for each document; higher is more relevant. `truncate` shortens documents that do not fit."""
        has_one_label = self._reranker.get_value().width == 1
        if not isinstance(query, str):
            raise InputError(f"the query must be a str, not {type(query).__name__}")

        def tokenize_pair(document: Any) -> TokenizedText:
            return TokenizedText(*self.tokenizer.tokenize_pair(query, document))

        scores = _compute_rows(self._reranker, self._tokenize_texts("documents", documents, tokenize_pair, truncate))
        return scores[:, 0] if has_one_label else scores

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path.name!r}, {'closed' if self.is_closed else f'context={self.context}'})"

    def _tokenize_texts(
        self, name: str, texts: Iterable[Any], tokenize_text: Callable[[Any], TokenizedText], truncate: bool
    ) -> list[TokenizedText]:
        if isinstance(texts, str | bytes | Mapping | set) or not isinstance(texts, Iterable):
            raise InputError(f"{name} must be a list of texts, not {type(texts).__name__}")
        results = []
        items: Iterable[Any] = create_progress_bar("Tokenizing", iterable=texts, unit="text")
        for index, item in enumerate(items):
            try:
                token_ids, second_segment_start = tokenize_text(item)
                if not token_ids:
                    raise InputError("it is empty, and this model adds no special token")
                if len(token_ids) > self.context:
                    token_ids = self._truncate_tokens(token_ids, tokenize_text("").token_ids, truncate)
                token_ids = validate_token_ids(token_ids, self.n_vocab, self.context)
                results.append(TokenizedText(token_ids, second_segment_start))
            except InputError as error:
                raise InputError(f"{name}[{index}]: {error}") from None
        return results

    def _truncate_tokens(self, token_ids: list[int], empty_text_ids: list[int], truncate: bool) -> list[int]:
        """Return `context` tokens that keep the closing special tokens, which `empty_text_ids` also ends with."""
        problem = f"its {len(token_ids)} tokens do not fit in the context of {self.context}"
        if len(empty_text_ids) >= self.context:
            raise InputError(f"{problem}, and {len(empty_text_ids)} of them cannot be truncated")
        if not truncate:
            raise InputError(f"{problem}; split it, or set `truncate`")
        n_closing = get_common_prefix_length(token_ids[::-1], empty_text_ids[::-1])
        return token_ids[: self.context - n_closing] + empty_text_ids[len(empty_text_ids) - n_closing :]


def _compute_rows(pooler: Resource[Pooler], texts: Sequence[TokenizedText]) -> NDArray[np.float32]:
    rows = np.empty((len(texts), pooler.get_value().width), "f4")
    with create_progress_bar("Encoding", len(texts), unit="text") as bar:
        for indices in pooler.get_value().split_into_batches(texts):
            with pooler.lock:
                rows[indices] = pooler.get_value().compute_rows([texts[index] for index in indices])
            bar.update(len(indices))
    return rows
