// Draws a run's spans as bars along its duration.

import { to } from "./address.js";
import { h } from "./dom.js";
import { duration, lasted } from "./format.js";
import { badge, link, tag, toneOf } from "./widgets.js";

export function timeline(run, spans) {
  const total = spans.reduce((end, span) => Math.max(end, span.at + span.ms), lasted(run)) || 1;
  const percent = (ms) => `${((100 * ms) / total).toFixed(2)}%`;

  function row(span) {
    const { label, state, tone = toneOf(state) } = describe(span, run);
    return h(
      "li",
      h("div.what", label, state && badge(state)),
      h("div.track", h(`span.bar.${tone}`, { style: { marginLeft: percent(span.at), width: percent(span.ms) } })),
      h("span.length", { title: `Began at ${duration(span.at)}` }, duration(span.ms)),
      span.message && h("p.faint", span.message),
    );
  }

  const scale = h("div.scale.faint", { "aria-hidden": "true" }, h("div", h("span", "0"), h("span", duration(total))));
  return h("div.timeline", scale, h("ol", spans.map(row)));
}

function describe(span, run) {
  // What is open on a run that has ended was cut off, by a restart for instance.
  const unfinished = span.open && (run.endedAt ? "interrupted" : "working");
  const agent = span.agent && link(to("agents", { q: span.agent }), span.agent);
  switch (span.kind) {
    case "attempt":
      return {
        label: [h("span", { title: span.replica }, `Attempt ${span.attempt}: `, agent), span.move && tag(span.move)],
        state: unfinished || span.outcome,
      };
    case "step": {
      // An interrupted step's own run may never have been recorded.
      const linked = span.runId && unfinished !== "interrupted";
      const name = linked ? link(to("runs", { correlationId: run.correlationId, run: span.runId }), span.id) : span.id;
      return {
        label: [h("span.step", "Step ", name), agent && h("span.faint", "at ", agent)],
        state: unfinished || span.state,
      };
    }
    case "passed":
      return { label: h("span", "Passed over ", agent), state: span.why };
    case "queue":
      return { label: h("span", "Queued for a free slot"), tone: "warn" };
    case "wait":
      return { label: h("span", "Wait before retrying"), tone: "warn" };
    default:
      return { label: h("span", span.kind), tone: "idle" };
  }
}
