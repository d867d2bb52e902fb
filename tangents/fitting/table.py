"""A fit's estimates and errors, as text and as a notebook's table."""

from html import escape
from math import floor, isfinite, log10
from typing import NamedTuple

MOST_ROWS = 60
HEADER = ("", "estimate", "error")


def _row(name: str, estimate: float, error: float) -> tuple[str, str, str]:
    """An estimate is shown to the third digit of its error, and to four of its own at least."""
    if not isfinite(error):
        return name, f"{estimate:.4g}", "at its bound"
    digits = max(4, 3 + floor(log10(abs(estimate) or error)) - floor(log10(error)))
    return (
        name,
        f"{estimate:#.{min(digits, 16)}g}".removesuffix("."),
        f"{error:#.3g}".removesuffix("."),
    )


class Table(NamedTuple):
    rows: list[tuple[str, str, str]]
    footer: str

    @classmethod
    def of(cls, numbers: list[tuple[str, float, float]], value: float, aic: float) -> "Table":
        """A stored number with no error is one that is never read, such as a triangle's zeros."""
        read = [x for x in numbers if x[2] != 0]
        rest = [(f"and {len(read) - MOST_ROWS:,} more", "", "")] * (len(read) > MOST_ROWS)
        return cls(
            [_row(*x) for x in read[:MOST_ROWS]] + rest, f"maximum {value:.10g}, AIC {aic:.10g}"
        )

    def text(self) -> str:
        rows = [HEADER, *self.rows]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join([*(f"{x:<{a}}  {y:>{b}}  {z:>{c}}" for x, y, z in rows), self.footer])

    def html(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(x)}</{tag}>" for x in cells) + "</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        return f"<table>{line(HEADER, 'th')}{body}</table><p>{self.footer}</p>"
