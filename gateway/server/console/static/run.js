// The panel that shows one run. The server explains it, and says what this key may do to it.

import { amend, to } from "./address.js";
import { answer, json, parts } from "./content.js";
import { h, update } from "./dom.js";
import { moment, money, number, words } from "./format.js";
import { call, perform } from "./gateway.js";
import { poll } from "./poll.js";
import { timeline } from "./timeline.js";
import { badge, link, loading, notice, problem, toneOf } from "./widgets.js";

const UNSETTLED = ["working", "awaiting-approval", "input-required", "auth-required"];

export function runPanel() {
  const [alerts, feedback, body] = [h("div"), h("div"), h("div.run-body")];
  const element = h(
    "article.card.run",
    { hidden: true, tabindex: -1, "aria-label": "Run" },
    h("button.plain.close", { type: "button", onclick: () => amend({ run: "" }) }, "Close"),
    alerts,
    feedback,
    body,
  );
  const busy = new Set();
  let shown, stop;

  function draw(run) {
    const { route, time, outcome, spans } = run.explanation;
    const failed = toneOf(run.state) === "bad";
    // An error is told once, as the outcome.
    const result = run.result && { ...run.result, error: undefined };
    update(
      body,
      h(
        "header",
        h("h2", run.skill ?? "(no skill)"),
        badge(run.state),
        run.actions.map((name) => action(name, run)),
      ),
      outcome && h(failed ? "p.problem" : "p", { "data-key": "outcome" }, outcome),
      h(
        "div.reasons",
        { "data-key": "reasons" },
        part("Why it went there", h("p", route)),
        part("Where the time went", h("p", time)),
      ),
      spans.length > 0 && part("Timeline", timeline(run)),
      run.detail && part("Detail, for admins", h("pre", { tabindex: 0 }, run.detail)),
      run.capture && part("Captured request", parts(run.capture.request.parts)),
      result && part("Result", answer(result).flat(2).filter(Boolean)),
      run.capture?.answer &&
        part("Captured answer", h("details", { open: !result }, h("summary", "As A2A"), json(run.capture.answer))),
      facts(run),
    );
    return UNSETTLED.includes(run.state);
  }

  function action(name, run) {
    if (name === "answer") return h("a.button", { href: to("try", { skill: run.skill, run: run.runId }) }, "Answer");
    const [label, act] = name === "cancel" ? ["Cancel run", cancel] : ["Retry", retry];
    return h("button", { type: "button", "data-key": name, onclick: () => act(run) }, label);
  }

  /** Does one thing to the run at a time, and says that it is doing so. `work` gives what to say afterwards. */
  async function attempt(run, doing, work) {
    if (busy.has(run.runId)) return;
    busy.add(run.runId);
    update(feedback, notice(doing));
    element.focus(); // the button may be about to go
    const said = await work().catch((error) => problem(error.message));
    busy.delete(run.runId);
    if (shown !== run.runId) return;
    update(feedback, said);
    follow();
  }

  function cancel(run) {
    attempt(run, "Canceling. This lasts until the agent confirms it, or up to 30 s.", async () => {
      const { state } = await perform("run.cancel", { runId: run.runId });
      if (state === "canceled") return;
      if (UNSETTLED.includes(state)) return problem("The agent has not stopped this task, so it goes on.");
      return notice(`There was nothing to cancel: this run is ${words(state)}.`);
    });
  }

  function retry(run, repeat = false) {
    attempt(run, "Sending the request again, as a new run.", async () => {
      const open = (runId) => void (shown === run.runId && (location.hash = to("runs", { run: runId })));
      try {
        return open((await perform("run.retry", { runId: run.runId, repeat })).runId);
      } catch (error) {
        if (error.facts?.runId) return open(error.facts.runId);
        if (repeat || error.reason !== "UNSUPPORTED_OPERATION") throw error;
        const again = h(
          "button",
          { type: "button", onclick: (event) => event.detail < 2 && retry(run, true) },
          "Repeat it",
        );
        return problem(error.message, " ", again);
      }
    });
  }

  function follow() {
    stop?.();
    const runId = shown;
    stop = runId && poll({ seconds: 0.5, load: () => call("run.get", { runId }), draw, alerts });
  }

  function show(runId) {
    if (runId === shown) return;
    shown = runId;
    element.hidden = !runId;
    update(alerts);
    update(feedback);
    update(body, loading());
    if (runId) element.focus();
    follow();
  }

  return { element, show };
}

const part = (title, content) => content.length !== 0 && h("section", { "data-key": title }, h("h3", title), content);

function facts(run) {
  const code = (text) => text && h("code", text);
  const other = (runId) => runId && link(to("runs", { run: runId }), code(runId));
  const related = (runId, text) =>
    runId && link(to("runs", { correlationId: run.correlationId, run: runId }), code(text));
  const { inputTokens, outputTokens, cost } = run.usage ?? {};
  const tokens = [
    [inputTokens, "in"],
    [outputTokens, "out"],
  ].filter(([amount]) => amount >= 0 && amount !== null);
  const entries = {
    Started: moment(run.startedAt),
    Caller: run.caller && (run.user ? `${run.caller}, for ${run.user}` : run.caller),
    Mode: run.mode !== "real" && words(run.mode),
    Profile: run.profile,
    Tokens: tokens.map(([amount, way]) => `${number(amount)} ${way}`).join(", "),
    Cost: typeof cost === "number" && money(cost),
    Run: code(run.runId),
    "Called by": related(run.parentId, run.parentId),
    "Answered by": other(run.answeredBy),
    "Retry of": other(run.retryOf),
    "Correlation id": related(run.runId, run.correlationId),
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
