// The panel that shows one run.

import { amend, to } from "./address.js";
import { h, update } from "./dom.js";
import { moment, words } from "./format.js";
import { call } from "./gateway.js";
import { poll } from "./poll.js";
import { whySlow, whyThere } from "./reasons.js";
import { spansOf } from "./spans.js";
import { timeline } from "./timeline.js";
import { answer, badge, link, loading, problem } from "./widgets.js";

const UNSETTLED = ["working", "input-required", "auth-required"];

export function runPanel() {
  const [alerts, refusal, body] = [h("div"), h("div"), h("div.run-body")];
  const close = () => amend({ run: "" });
  const element = h(
    "article.card.run",
    { hidden: true, tabindex: -1, "aria-label": "Run", onkeydown: (event) => void (event.key === "Escape" && close()) },
    h("button.plain.close", { type: "button", onclick: close }, "Close"),
    alerts,
    refusal,
    body,
  );
  let shown, stop;

  function draw(run) {
    const spans = spansOf(run);
    const unsettled = UNSETTLED.includes(run.state);
    const cancelButton = unsettled && h("button", { type: "button", onclick: () => cancel(run) }, "Cancel run");
    update(
      body,
      h("header", h("h2", run.skill ?? "(no skill)"), badge(run.state), cancelButton),
      h(
        "div.reasons",
        part("Why it went there", h("p", whyThere(run, spans))),
        part("Where the time went", h("p", whySlow(run, spans))),
      ),
      spans.length > 0 && part("Timeline", timeline(run, spans)),
      run.error && part("Error", problem(run.error.message)),
      run.result && part("Result", answer(run.result)),
      facts(run),
    );
    return unsettled;
  }

  async function cancel(run) {
    try {
      await call("run.cancel", { runId: run.runId });
    } catch (error) {
      const foreign = error.reason === "TASK_NOT_FOUND" && run.caller;
      update(refusal, problem(foreign ? `Only ${run.caller}, who began this run, can cancel it.` : error.message));
    }
  }

  function show(runId) {
    if (runId === shown) return;
    shown = runId;
    stop?.();
    element.hidden = !runId;
    if (!runId) return;
    update(alerts);
    update(refusal);
    update(body, loading());
    element.focus();
    stop = poll({ seconds: 0.5, load: () => call("run.get", { runId }), draw, alerts });
  }

  return { element, show };
}

const part = (title, content) => h("section", { "data-key": title }, h("h3", title), content);

function facts(run) {
  const code = (text) => text && h("code", text);
  const entries = {
    Started: moment(run.startedAt),
    Caller: run.caller,
    Mode: run.mode !== "real" && words(run.mode),
    Profile: run.profile,
    Run: code(run.runId),
    "Called by":
      run.parentId && link(to("runs", { correlationId: run.correlationId, run: run.parentId }), code(run.parentId)),
    "Correlation id": link(to("runs", { correlationId: run.correlationId, run: run.runId }), code(run.correlationId)),
    Trace: code(run.traceId),
    Task: code(run.taskId),
    Context: code(run.contextId),
  };
  const known = Object.entries(entries).filter(([, value]) => value);
  return h(
    "dl.facts",
    { "data-key": "facts" },
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}
