"""Builds a directed graph and renders it as SVG with Graphviz."""

import re
from collections.abc import Hashable
from html import escape
from typing import Any

from ov_frontend.explore.extras import import_extra
from ov_frontend.explore.figures import Drawing
from ov_frontend.explore.formatting import truncate_text
from ov_frontend.printable import escape_control_characters

MAX_DIAGRAM_NODES = 250  # a larger drawing is slow to lay out and unreadable

_FILL_COLORS = {
    "op": "#dbe9f9",
    "leaf": "#f1f2f4",
    "state": "#fdf0c4",
    "write": "#fcd9b8",
    "focus": "#b9e4c9",
    "merged": "#e6def5",
}
_FONT = {"fontname": "Helvetica", "fontsize": 11}
_MAX_LINE_LENGTH = 44


class Diagram:
    def __init__(self) -> None:
        layout = {"ranksep": 0.22, "nodesep": 0.2, "pad": 0.1, "bgcolor": "white", "newrank": True}
        self._graph = import_extra("pygraphviz").AGraph(directed=True, **layout, **_FONT)
        self._graph.node_attr.update(
            shape="box", style="filled", color="#8a8f98", margin="0.06,0.04", height=0, **_FONT
        )
        self._graph.edge_attr.update(color="#5f6670", arrowsize=0.6)
        self._ids: dict[Hashable, str] = {}
        self._clusters: dict[str, Any] = {}

    def add_node(self, key: Hashable, title: str, *details: str, category: str = "op", cluster: str = "") -> None:
        """Add a node with the fill color of `category`, inside the cluster titled `cluster` if that is not empty."""
        name = f"n{len(self._ids)}"
        self._ids[key] = name
        lines = [
            f"<b>{_escape_label(title)}</b>",
            *(f'<font point-size="10">{_escape_label(detail)}</font>' for detail in details if detail.strip()),
        ]
        self._get_or_create_cluster(cluster).add_node(
            name, label=f"<{'<br/>'.join(lines)}>", fillcolor=_FILL_COLORS[category]
        )

    def add_edge(self, source: Hashable, destination: Hashable, dashed: bool = False) -> None:
        """Add an edge, unless it is a self-loop or `source` or `destination` is not in the diagram."""
        if source in self._ids and destination in self._ids and source != destination:
            self._graph.add_edge(self._ids[source], self._ids[destination], style="dashed" if dashed else "solid")

    def __contains__(self, key: Hashable) -> bool:
        return key in self._ids

    def render_drawing(self) -> Drawing:
        svg = self._graph.draw(format="svg", prog="dot").decode()
        return Drawing(re.sub(r"<!--.*?-->|<title>.*?</title>|\n", "", svg[svg.index("<svg") :].replace("\n ", " ")))

    def _get_or_create_cluster(self, title: str) -> Any:
        if title and title not in self._clusters:
            attributes = {
                "label": f"<{_escape_label(title)}>",
                "labeljust": "l",
                "style": "rounded",
                "color": "#b5bac2",
            }
            self._clusters[title] = self._graph.add_subgraph(name=f"cluster{len(self._clusters)}", **attributes)
        return self._clusters[title] if title else self._graph


def _escape_label(text: str) -> str:
    """Escape `text` for an HTML label. Graphviz expands backslash sequences even there."""
    return escape(truncate_text(escape_control_characters(text), _MAX_LINE_LENGTH)).replace("\\", "\\\\") or " "
