"""The parts of a graph that all text encoders share: inputs, bidirectional attention and pooled outputs."""

from dataclasses import dataclass

from op_table import ggml
from op_table.ggml import Tensor
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.pooling import Pooling
from ov_frontend.models.builder import BatchLayout, Builder
from ov_frontend.models.inputs import N_SEQS, N_TOKENS, CausalMask
from ov_frontend.models.pooling import build_classifier, read_pooling_type
from ov_frontend.models.weights import Weights

# The port names, which match sentence-transformers' exports.
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
HIDDEN_STATES = "last_hidden_state"
SENTENCE_EMBEDDING = "sentence_embedding"
CLASSIFIER_LOGITS = "logits"

# The names of leaves that are derived from the attention mask.
PADDING_MASK = "padding_mask"  # added to the attention scores
POOLING_MASKS = {pooling: f"pooled.{pooling.name}" for pooling in Pooling}  # 1 for each token that is pooled


@dataclass(frozen=True)
class Encoder:
    outputs: dict[str, Tensor]  # HIDDEN_STATES, and SENTENCE_EMBEDDING and CLASSIFIER_LOGITS if the file supports them
    n_vocab: int
    lacks_pooler: bool  # the file has a classifier, but not the dense layer that precedes it

    def build_graph(self, *output_names: str) -> Graph:
        """Return the graph that computes `output_names`, by default all outputs."""
        return Graph.of(*(self.outputs[name].named(name) for name in output_names or self.outputs))


class EncoderBuilder(Builder):
    """A builder without a KV cache. Sequences are right-padded to one length."""

    supported_causal_values = (False, True)  # each family validates attention.causal

    def __init__(self, file: GGUFFile, context: int | None = None) -> None:
        super().__init__(file, BatchLayout.EXPORT, context)
        self.padding_mask = ggml.new_tensor("f32", [N_TOKENS, N_TOKENS, 1, N_SEQS], PADDING_MASK)

    def update_kv_cache(
        self, k: Tensor, v: Tensor, weights: Weights, mask: CausalMask
    ) -> tuple[Tensor, Tensor, Tensor]:
        return k, v, self.padding_mask

    def finalize_encoder(self, hidden_states: Tensor) -> Encoder:
        hparams = self.hparams
        weights = self.weights
        pooling = read_pooling_type(hparams)
        outputs = {HIDDEN_STATES: hidden_states}
        if pooling is not Pooling.RANK:
            outputs[SENTENCE_EMBEDDING] = _pool_tokens(hidden_states, pooling or Pooling.MEAN)
        lacks_pooler = "cls.output.weight" in weights and "cls.weight" not in weights
        if "cls.output.weight" in weights and not lacks_pooler:
            head_pooling = Pooling(hparams.get_choice("classifier.pooling_type", int(Pooling.CLS), int(Pooling.MEAN)))
            outputs[CLASSIFIER_LOGITS] = build_classifier(_pool_tokens(hidden_states, head_pooling), hparams, weights)
        else:
            weights.ignore_tensors("cls.weight", "cls.bias")  # an incomplete classifier does not affect embeddings
        weights.check_all_used()
        return Encoder(outputs, self.n_vocab, lacks_pooler)


def _pool_tokens(hidden_states: Tensor, pooling: Pooling) -> Tensor:
    """Reduce `hidden_states` to [features, sequences]."""
    n_embd = hidden_states.ne[0]
    if pooling is Pooling.CLS:
        return ggml.cont(ggml.view_2d(hidden_states, n_embd, N_SEQS, hidden_states.nb[2], 0))
    pooling_mask = ggml.new_tensor("f32", [N_TOKENS, 1, N_SEQS], POOLING_MASKS[pooling])
    mean = ggml.mul_mat(ggml.transpose(hidden_states), pooling_mask) / ggml.sum_rows(pooling_mask)
    return ggml.reshape(mean, n_embd, N_SEQS)
