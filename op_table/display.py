"""Gives a graph, a tensor or a model its display in a notebook cell."""

from pkgutil import resolve_name


class Displayed:
    def _repr_html_(self) -> str:
        # The renderer is in the top layer and is slow to import, so it is resolved by name when a notebook calls.
        return resolve_name("ov_frontend.explore:render_html")(self)
