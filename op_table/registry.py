"""The mapping from a ggml op's name to its translator."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from op_table.value import Value

if TYPE_CHECKING:  # an Op refers to its registry
    from op_table.context import Op

# A translator returns the result's values in NumPy's order and in any shape. An op that packs several results into one
# tensor returns them as a list, so that a view of one is read without concatenating them.
type Translator = Callable[[Op], Value | Sequence[Value]]

UNSUPPORTED_OPS = {
    **dict.fromkeys(
        """CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK FLASH_ATTN_BACK GET_ROWS_BACK IM2COL_BACK OPT_STEP_ADAMW
        OPT_STEP_SGD POOL_2D_BACK REPEAT_BACK RMS_NORM_BACK SIGMOID_BACK SILU_BACK SOFT_MAX_BACK""".split(),  # noqa: SIM905
        "a training op",
    ),
    **dict.fromkeys(["CUSTOM", "MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3"], "a call to a C function"),
    "SLEEP": "a delay for testing ggml's backends",
}


class Registry(ChainMap[str, Translator]):
    def register_translator[T: Translator](self, *ops: str) -> Callable[[T], T]:
        """Return a decorator that makes a function the translator of `ops`, replacing any earlier one."""

        def add_translator(translator: T) -> T:
            self.update(dict.fromkeys(ops, translator))
            return translator

        return add_translator

    def create_overlay(self, translators: Mapping[str, Translator]) -> Self:
        """Return a registry that looks an op up in `translators`, and then in this registry."""
        return self.new_child(dict(translators))


TRANSLATORS = Registry()  # the default, which importing `op_table.ops` fills
translates = TRANSLATORS.register_translator
