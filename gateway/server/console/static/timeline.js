// Draws a run's spans as bars along its duration.

import { to } from "./address.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { badge, link, tag, toneOf } from "./widgets.js";

export function timeline({ explanation: { spans }, durationMs, correlationId }) {
  const total = spans.reduce((end, span) => Math.max(end, span.at + span.ms), durationMs) || 1;
  const percent = (ms) => `${((100 * ms) / total).toFixed(2)}%`;

  function row({ kind, label, at, ms, state, move, message, agent, runId }) {
    const address = runId ? to("runs", { correlationId, run: runId }) : agent && to("agents", { q: agent });
    const tone = ms === null ? "idle" : state ? toneOf(state) : "warn";
    return h(
      "li",
      h(
        "div.what",
        h(kind === "step" ? "span.step" : "span", address ? link(address, label) : label),
        move && tag(move),
        state && badge(state),
      ),
      h("div.track", h(`span.bar.${tone}`, { style: { marginLeft: percent(at), width: percent(ms) } })),
      h("span.length", { title: `Began at ${duration(at)}` }, ms === null ? "unknown" : duration(ms)),
      message && h("p.faint", message),
    );
  }

  const scale = h("div.scale.faint", { "aria-hidden": "true" }, h("div", h("span", "0"), h("span", duration(total))));
  return h("div.timeline", scale, h("ol", spans.map(row)));
}
