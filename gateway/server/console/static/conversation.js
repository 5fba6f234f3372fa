// The calls of Try it: streams each one, takes the answer to a question, and cancels.

import { h, update } from "./dom.js";
import { call, stream } from "./gateway.js";
import { turn } from "./turn.js";
import { empty, field, problem } from "./widgets.js";

const WAITING = ["input-required", "auth-required"];

/** `onBusy` is told whenever a call begins or ends. */
export function conversation(onBusy) {
  const turns = h(
    "ol.turns",
    h("li", empty("Nothing sent yet", "Pick a skill and send a message. The answer streams in here.")),
  );
  const alerts = h("div");
  const reply = h("input", { required: true, autocomplete: "off" });
  const form = h(
    "form.reply",
    { hidden: true, onsubmit: answer },
    field("Your answer", reply),
    h("button.primary", "Answer"),
  );
  const cancelButton = h("button", { type: "button", hidden: true, onclick: cancel }, "Cancel");
  let current;

  async function send(params) {
    const shown = turn(params);
    const sent = (current = { shown, hangUp: new AbortController() });
    turns.append(shown.element);
    update(alerts);
    offer({ busy: true });
    shown.element.scrollIntoView({ block: "nearest" });
    try {
      for await (const event of stream("skill.stream", params, sent.hangUp.signal)) {
        shown.take(event);
        if (event.type === "started") sent.runId = event.runId;
        if (event.type === "result") sent.result = event;
      }
      if (!sent.result)
        throw new Error("The connection broke before the result came. See under Runs how the call ended.");
    } catch (error) {
      if (sent.hangUp.signal.aborted) shown.report("canceled");
      else shown.fail(error);
    }
    offer({ asking: WAITING.includes(sent.result?.state) });
  }

  function offer({ busy = false, asking = false }) {
    form.hidden = !asking;
    cancelButton.hidden = !busy && !asking;
    onBusy(busy);
    if (asking) reply.focus();
  }

  function answer(event) {
    event.preventDefault();
    const { taskId, contextId, correlationId } = current.result;
    send({ content: reply.value, taskId, contextId, correlationId });
    form.reset();
  }

  async function cancel() {
    const sent = current;
    // Before the run has an id, hanging up is the way to cancel it.
    if (!sent.runId) return sent.hangUp.abort();
    const asking = !form.hidden;
    try {
      const run = await call("run.cancel", { runId: sent.runId });
      if (!asking || sent !== current) return;
      sent.shown.report(run.state, run.agent);
      offer({ asking: WAITING.includes(run.state) });
    } catch (error) {
      update(alerts, problem(error.message));
    }
  }

  return {
    element: h("section.card.conversation", { "aria-label": "Answer" }, turns, alerts, h("footer", form, cancelButton)),
    begin(params) {
      update(turns);
      send(params);
    },
  };
}
