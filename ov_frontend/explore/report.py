"""Tables and reports, rendered as text or HTML. Their contents are always escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ov_frontend.explore.extras import import_extra
from ov_frontend.explore.formatting import format_value

_MAX_DISPLAY_ROWS = 40


@dataclass(frozen=True, repr=False)
class Table:
    """Displays only its first rows. `rows` and `to_pandas` contain all of them."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def to_pandas(self) -> Any:
        return import_extra("pandas").DataFrame(self.rows, columns=self.columns)

    def to_records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def __repr__(self) -> str:
        cells = [self.columns, *([format_value(value) for value in row] for row in self.rows[:_MAX_DISPLAY_ROWS])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        layout = "  ".join(
            f"{{:{'>' if is_number else '<'}{width}}}"
            for is_number, width in zip(self._detect_numeric_columns(), widths, strict=True)
        )
        return "\n".join(filter(None, [*(layout.format(*row).rstrip() for row in cells), self._format_omitted_count()]))

    def _repr_html_(self) -> str:
        alignments = ["right" if is_number else "left" for is_number in self._detect_numeric_columns()]

        def render_row(tag: str, row: Sequence[Any]) -> str:
            return f"<tr>{''.join(_render_cell(tag, *pair) for pair in zip(row, alignments, strict=True))}</tr>"

        body = "".join(render_row("td", row) for row in self.rows[:_MAX_DISPLAY_ROWS])
        table = _render_table(f"<thead>{render_row('th', self.columns)}</thead><tbody>{body}</tbody>")
        return table + _render_note(self._format_omitted_count())

    def _detect_numeric_columns(self) -> list[bool]:
        visible_rows = self.rows[:_MAX_DISPLAY_ROWS]
        return [any(isinstance(row[i], int | float) for row in visible_rows) for i in range(len(self.columns))]

    def _format_omitted_count(self) -> str:
        return f"and {len(self.rows) - _MAX_DISPLAY_ROWS:,} more rows" if len(self.rows) > _MAX_DISPLAY_ROWS else ""


@dataclass(frozen=True, repr=False)
class Report:
    """A title, named fields, and tables."""

    title: str
    fields: Mapping[str, object] = field(default_factory=dict)
    tables: Sequence[Table] = ()
    hint: str = ""  # related functions; displayed only in HTML

    def __repr__(self) -> str:
        fields = self._get_nonempty_fields()
        width = max(map(len, fields), default=0)
        field_lines = "\n".join(f"{name:{width}}  {format_value(value)}" for name, value in fields.items())
        tables = [repr(table) for table in self.tables if table.rows]
        return "\n\n".join(filter(None, [format_value(self.title), field_lines, *tables]))

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr>{_render_cell('th', name)}{_render_cell('td', value)}</tr>"
            for name, value in self._get_nonempty_fields().items()
        )
        parts = [_render_table(rows)] * bool(rows) + [table._repr_html_() for table in self.tables if table.rows]
        body = "".join(
            f'<div style="display:inline-block;vertical-align:top;margin-right:2em">{part}</div>' for part in parts
        )
        # The CSS classes prevent MathJax from parsing a pair of dollar signs as a formula.
        title = f"<p><b>{escape(format_value(self.title))}</b></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{body}{_render_note(self.hint)}</div>'

    def _get_nonempty_fields(self) -> dict[str, object]:
        return {name: value for name, value in self.fields.items() if value not in (None, "")}


class Reportable:
    """A mixin that displays an object as its report, both in a cell and when printed."""

    def build_report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.build_report())

    def _repr_html_(self) -> str:
        return self.build_report()._repr_html_()


def _render_cell(tag: str, value: object, alignment: str = "left") -> str:
    return f'<{tag} style="text-align:{alignment}">{escape(format_value(value))}</{tag}>'


def _render_table(content: str) -> str:
    return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0">{content}</table>'


def _render_note(text: str) -> str:
    return f"<p><small>{escape(text)}</small></p>" if text else ""
