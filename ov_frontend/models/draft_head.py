"""The draft head: a file's first multi-token prediction (`nextn`) layer, as a decoder of its own.

Its input at each position is that position's token and the main model's final hidden state at the position before.
Its logits predict the next token, and its own final hidden state is the input for a further draft token.
"""

from collections.abc import Iterator

from op_table import ggml
from op_table.ggml import Tensor
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.blocks import linear
from ov_frontend.models.builder import BatchLayout, Builder
from ov_frontend.models.inputs import INPUT_EMBEDDINGS, DecoderVariant
from ov_frontend.models.weights import Weights

# If the layer lacks one of these tensors, it shares the main model's.
_OUTPUT_TENSOR_NAMES = {"output_norm": "nextn.shared_head_norm", "output": "nextn.shared_head_head"}


class DraftHeadBuilder(Builder):
    """A family's function builds the draft head when it receives this builder. Hidden states are INPUT_EMBEDDINGS."""

    def __init__(self, file: GGUFFile, context: int | None) -> None:
        super().__init__(file, BatchLayout.PAGED, context, DecoderVariant(returns_hidden_states=True))
        self._layer = self.weights.select_layer(self.n_layers)
        self._last_layer_index = self.n_layers

    def embed(self, scale: float = 1) -> Tensor:
        table = self._layer.get_optional("nextn.embed_tokens.weight", self.n_embd, self.n_vocab)
        tokens = self.to_batch_shape(ggml.get_rows(table, self.input_ids)) if table else super().embed(scale)
        hidden_states = ggml.new_tensor("f32", tokens.ne, INPUT_EMBEDDINGS)
        tokens = self.rms_norm(tokens, self._layer, "nextn.enorm")
        hidden_states = self.rms_norm(hidden_states, self._layer, "nextn.hnorm")
        return linear(ggml.concat(tokens, hidden_states, 0), self._layer, "nextn.eh_proj", self.n_embd)

    def layers(self) -> Iterator[Weights]:
        return iter([self._layer])

    def _locate_output_tensor(self, name: str) -> tuple[Weights, str]:
        layer_name = _OUTPUT_TENSOR_NAMES[name]
        return (self._layer, layer_name) if f"{layer_name}.weight" in self._layer else (self.weights, name)

    def _check_weights_used(self) -> None:
        self._layer.check_all_used()
