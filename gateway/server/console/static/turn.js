// One call in Try it: what was sent, its progress as it streams, and how it ended.

import { to } from "./address.js";
import { h, update } from "./dom.js";
import { count, duration, words } from "./format.js";
import { answer, badge, link, problem } from "./widgets.js";

const LOG_LINES = 200;

export function turn({ content, payload }) {
  const began = performance.now();
  const [status, log, output] = [h("header", { role: "status" }, badge("working")), h("ol.log"), h("div.output")];
  const sent = h("div.sent", content && h("pre.prose", content), payload && h("pre", JSON.stringify(payload)));
  const artifacts = new Map();
  let runId;

  function report(state, ...facts) {
    const timeline = runId && link(to("runs", { run: runId }), "Open its timeline");
    update(status, badge(state), h("span.faint", facts.filter(Boolean).join(" · ")), timeline);
  }

  function note(text) {
    log.append(h("li", text));
    if (log.childElementCount > LOG_LINES) log.firstChild.remove();
  }

  function progress({ text, parts = [], artifactId, append }) {
    const said = text + parts.map((part) => ("data" in part ? JSON.stringify(part.data) : "[file]")).join("");
    if (artifactId === undefined) return said && note(said);
    if (!artifacts.has(artifactId)) artifacts.set(artifactId, output.appendChild(h("pre.prose")));
    artifacts.get(artifactId)[append ? "append" : "replaceChildren"](said);
  }

  const elapsed = () => duration(performance.now() - began);
  return {
    element: h("li.turn", (content || payload) && sent, h("div.received", status, log, output)),
    take(event) {
      if (event.type === "started") {
        runId = event.runId;
        report("working");
      } else if (event.type === "progress") progress(event);
      else if (event.type === "step") note(`Step ${event.id}: ${words(event.state)}`);
      else if (event.type === "result") {
        report(event.state, event.agent, event.attempts > 1 && count(event.attempts, "attempt"), elapsed());
        // What was streamed before a failure is all that there is to see of the work.
        if (!event.isError) update(output);
        output.append(h("div.output", answer(event)));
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
