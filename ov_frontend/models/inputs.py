"""The size symbols and the input leaves of a decoder's graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from op_table import ggml

N_SEQS = ggml.symbol("n_seqs")
N_TOKENS = ggml.symbol("n_tokens")  # new tokens per sequence
N_KV = ggml.symbol("n_kv")  # cached and new tokens per sequence
N_VALID = ggml.symbol("n_valid")  # tokens of a padded chunk that are not padding
N_ROWS = N_SEQS * N_TOKENS

# The names of the input leaves.
INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
LOGITS_INDICES = "output_rows"  # the indices of the rows that need logits
SEQUENCE_INDICES = "sequence_numbers"  # arange(n_seqs)
IS_VALID = "is_valid"  # 1 for a token, 0 for padding
LAST_ROWS_SELECTOR = "last_rows"  # the prefix of the one-hot selectors of `Builder.select_last_rows`
INPUT_EMBEDDINGS = "input_embeddings"  # zeros for a row that is a token
TOKEN_MASK = "token_mask"  # 1 for a row that is a token, 0 for one in INPUT_EMBEDDINGS

FINAL_HIDDEN_STATES = "hidden_states"  # the name of the output that holds the input of the output matrix
ALL_HIDDEN_STATES = "all_hidden_states"  # the same for every token, and not only for those that need logits


class DecoderVariant(NamedTuple):
    """The optional inputs and outputs of a decoder's graph."""

    takes_embeddings: bool = False
    returns_hidden_states: bool = False


DEFAULT_VARIANT = DecoderVariant()


@dataclass(frozen=True)
class CausalMask:
    """A description of the earlier tokens that a token attends to."""

    window: int = 0  # the sliding window's length, including the token itself; 0 is unlimited
    chunk: int = 0  # if nonzero, a token attends only within its chunk of this length
    alibi: float = 0  # ALiBi's max bias; if nonzero, an unmasked element is the negated distance instead of 0
    sinks: tuple[float, ...] = field(default=(), compare=False)  # sink logits, set only for paged attention

    @property
    def name(self) -> str:
        """The name of the mask's input leaf."""
        return f"causal_mask.{self.window}.{self.chunk}.{self.alibi:g}"
