"""Figures, and how they are shown: as table rows, JSON and a chart."""

import statistics
from dataclasses import asdict, dataclass
from html import escape

from tests.bench.wire import Json

# "Linear" is taken to mean that at ten times the size or more, a unit costs at most this much more.
LINEAR = 1.5


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    charted: bool = False

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def row(self) -> str:
        spread = f"{number(min(self.samples))} to {number(max(self.samples))}" if len(set(self.samples)) > 1 else ""
        target = ""
        if self.met is not None:
            bound = f"at most {self.at_most:,g}" if self.at_least is None else f"at least {self.at_least:,g}"
            target = f"{bound:<16}{'met' if self.met else 'MISSED'}"
        return f"  {self.name:<62}{number(self.value):>9} {self.unit:<10}{spread:<20}{target}".rstrip()

    def as_json(self) -> Json:
        return asdict(self) | {"value": self.value, "met": self.met}


HEADING = f"  {'':<62}{'median':>9} {'':<10}{'range':<20}target"


def ratio(name: str, over: list[float], under: list[float], **target: float) -> Figure:
    """Divides round by round, since neighbours in time share the machine's conditions."""
    return Figure(name, [a / b for a, b in zip(over, under, strict=True)], "x", **target)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def chart(figures: list[Figure]) -> str:
    """Bars of calls per CPU-second, from figures in CPU microseconds per call."""
    rates = sorted(((1e6 / figure.value, figure.name) for figure in figures), reverse=True)
    height = 50 + 30 * len(rates)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" role="img"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        "<title>Calls per CPU-second</title>",
        f'<rect width="640" height="{height}" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Calls per CPU-second (more is better)</text>',
    ]
    for position, (rate, name) in enumerate(rates):
        top, width = 42 + 30 * position, 380 * rate / rates[0][0]
        colour = "#0969da" if name.startswith("gateway") else "#8c959f"
        lines += [
            f'<text x="180" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="190" y="{top}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{196 + width:.0f}" y="{top + 15}">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
