// One call in Try it: what was sent, its progress as it streams, and how it ended.

import { to } from "./address.js";
import { answer, parts } from "./content.js";
import { h, update } from "./dom.js";
import { count, duration, words } from "./format.js";
import { badge, link, problem } from "./widgets.js";

const LOG_LINES = 200;

/** With no `params`, the turn is one that was sent before this page was opened. */
export function turn(params) {
  const began = performance.now();
  const [status, log, output] = [h("footer", { role: "status" }, badge("working")), h("ol.log"), h("div.output")];
  const sent = params
    ? parts([
        { text: params.content ?? "" },
        ...(params.payload ? [{ data: params.payload }] : []),
        ...(params.parts ?? []),
      ])
    : [];
  const [streamed, blocks] = [new Map(), new Map()];
  let runId;

  function report(state, ...facts) {
    const timeline = runId && link(to("runs", { run: runId }), "Open its timeline");
    update(status, badge(state), h("span.faint", facts.filter(Boolean).join(" · ")), timeline);
  }

  function note(...said) {
    log.append(h("li", said));
    if (log.childElementCount > LOG_LINES) log.firstChild.remove();
  }

  function progress({ text, parts: others = [], artifactId, append }) {
    if (artifactId === undefined) return (text || others.length) && note(text, parts(others));
    if (!blocks.has(artifactId)) blocks.set(artifactId, output.appendChild(h("div.output")));
    const block = blocks.get(artifactId);
    if (!append || !streamed.has(artifactId)) {
      streamed.set(artifactId, []);
      block.replaceChildren();
    }
    streamed.get(artifactId).push({ text }, ...others);
    const growing = block.lastChild?.matches(".prose") && block.lastChild;
    if (growing) growing.append(text);
    block.append(...parts(growing ? others : [{ text }, ...others]));
  }

  const elapsed = () => params && duration(performance.now() - began);
  return {
    element: h("li.turn", sent.length > 0 && h("div.sent", sent), h("div.received", log, output, status)),
    take(event) {
      runId ??= event.type === "step" ? undefined : event.runId;
      if (event.type === "started") report("working");
      else if (event.type === "progress") progress(event);
      else if (event.type === "step") note(`Step ${event.id}: ${words(event.state)}`);
      else if (event.type === "result") {
        report(event.state, event.agent, event.attempts > 1 && count(event.attempts, "attempt"), elapsed());
        update(output, answer(event, streamed));
      }
    },
    fail(error) {
      const canceled = error.reason === "CANCELED";
      report(canceled ? "canceled" : "failed", elapsed());
      output.append(canceled ? h("p.faint", error.message) : problem(error.message));
    },
    report,
  };
}
