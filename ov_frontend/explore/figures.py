"""Images that display in a cell and persist in a saved notebook. Their white background suits any theme."""

import io
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from op_table.errors import InputError
from ov_frontend.explore.extras import import_extra
from ov_frontend.explore.formatting import truncate_text
from ov_frontend.printable import escape_control_characters

BLUE = "#2b6cb0"
ORANGE = "#d95f02"
GRAY = "#8a8f98"

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def escape_plot_text(text: str, max_length: int) -> str:
    """Truncate and escape `text`. Matplotlib would parse text between dollar signs as a formula."""
    return truncate_text(escape_control_characters(text), max_length).replace("$", r"\$")


@dataclass(frozen=True, repr=False)
class Drawing:
    svg: str

    def save(self, path: str | PathLike[str]) -> None:
        try:
            Path(path).write_text(self.svg, "utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    def _repr_html_(self) -> str:
        # In an untrusted notebook, JupyterLab hides inline SVG but displays an <img>.
        data = b64encode(self.svg.encode()).decode()
        return f'<img alt="A drawing of a graph" style="max-width:100%" src="data:image/svg+xml;base64,{data}">'

    def __repr__(self) -> str:
        return "<Drawing>"


class Plot:
    """`figure` is a Matplotlib figure. It is not registered with pyplot, so a cell displays it only once."""

    def __init__(self, width: float, height: float) -> None:
        with self._use_style():
            self.figure = import_extra("matplotlib.figure").Figure((width, height), layout="constrained")

    @contextmanager
    def create_subplots(self, *grid_shape: int, **options: Any) -> Iterator[Any]:
        """Yield the axes of `Figure.subplots`, with the plot style active."""
        with self._use_style():
            yield self.figure.subplots(*grid_shape, **options)

    def _repr_png_(self) -> bytes:
        with self._use_style(), io.BytesIO() as file:
            self.figure.savefig(file, format="png", dpi=100, metadata={"Software": None})
            return file.getvalue()

    def __repr__(self) -> str:
        return "<Plot>"

    @staticmethod
    def _use_style() -> Any:
        return import_extra("matplotlib.style").context(["default", _STYLE])
