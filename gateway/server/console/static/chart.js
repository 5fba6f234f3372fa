// A bar chart over time. It is a picture of figures that its view also gives as a table.

import { h } from "./dom.js";

/** Each series is `{name, tone, value}`, and later ones are drawn over earlier ones. */
export function chart({ title, points, series, format, label, address }) {
  const top = ceiling(Math.max(...points.flatMap((point) => series.map(({ value }) => value(point) ?? 0))));

  function column(point) {
    const known = series.filter(({ value }) => value(point));
    const said = known.map(({ name, value }) => `${name} ${format(value(point))}`).join(", ");
    const bar = ({ tone, value }) => h(`span.${tone}`, { style: { height: `${(100 * value(point)) / top}%` } });
    return h("a", { href: address(point), title: `${label(point)}: ${said || "none"}`, tabindex: -1 }, known.map(bar));
  }

  const legend = series.length > 1 && series.map(({ name, tone }) => h(`span.faint.legend.${tone}`, name));
  const ticks = [points[0], points[points.length >> 1], points.at(-1)];
  return h(
    "figure.card.chart",
    h("figcaption", h("h2", title), legend),
    h(
      "div.plot",
      { "aria-hidden": "true" },
      h(
        "div.levels.faint",
        [top, top / 2, 0].map((level) => h("span", level ? format(level) : "0")),
      ),
      h("div.columns", points.map(column)),
      h(
        "div.ticks.faint",
        ticks.map((point) => h("span", label(point))),
      ),
    ),
  );
}

/** A round number at or above this one, whose half is whole too. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((times) => times * unit).find((round) => round >= value);
}
