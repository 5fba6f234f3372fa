// The turns of Try it: streams each call, keeps the context and the question that waits, and cancels.

import { h, update } from "./dom.js";
import { call, perform, stream } from "./gateway.js";
import { turn } from "./turn.js";
import { empty, notice, problem } from "./widgets.js";

const WAITING = ["input-required", "auth-required"];
const TASK_IS_OVER = [-32001, -32004];

/** `changed` is called whenever `busy`, `question` or `runId` may have changed. */
export function conversation(changed) {
  const nothing = h("li", empty("Nothing sent yet", "Pick a skill and send a message. The answer streams in here."));
  const [turns, alerts] = [h("ol.turns", nothing), h("div")];
  const element = h(
    "div.transcript",
    { tabindex: 0, role: "group", "aria-label": "Transcript" },
    h("div", turns, alerts),
  );
  const runs = new Set();
  let last, sending, canceling;
  const waiting = () => (WAITING.includes(last?.state) ? last : undefined);

  function add(params) {
    const shown = turn(params);
    nothing.remove();
    turns.append(shown.element);
    update(alerts);
    element.scrollTop = 0; // its end, since the transcript is laid out from the bottom
    return shown;
  }

  /** The message as the next call of this conversation. */
  function params(message) {
    const question = waiting()?.skill === message.skill ? waiting() : undefined;
    return { ...message, contextId: last?.contextId, taskId: question?.taskId, correlationId: question?.correlationId };
  }

  /** Resolves to false if the message brought no answer, and so may have to be sent again. */
  async function send(message) {
    const asked = params(message);
    const sent = (sending = { shown: add(asked), hangUp: new AbortController() });
    let result, refusal;
    changed();
    try {
      for await (const event of stream("skill.stream", asked, sent.hangUp.signal)) {
        sent.shown.take(event);
        if (event.type === "started") sent.runId = event.runId;
        if (event.type !== "result") continue;
        // The result is on the screen, so Send and Cancel must not wait for the stream to close.
        result = event;
        break;
      }
      if (!result) throw new Error("The connection broke before the result came. See under Runs how the call ended.");
      refusal = result.error?.code === undefined ? undefined : result.error;
    } catch (error) {
      refusal = error;
      if (sent.hangUp.signal.aborted) sent.shown.report("canceled");
      else sent.shown.fail(error);
    }
    if (sending !== sent) return true;
    sending = undefined;
    update(alerts);
    const canceled = sent.hangUp.signal.aborted || refusal?.reason === "CANCELED";
    runs.add(sent.runId);
    if (!refusal) last = { ...result, skill: asked.skill, shown: sent.shown };
    else if (asked.taskId && (canceled || TASK_IS_OVER.includes(refusal.code))) last.state = undefined;
    changed();
    return !refusal || canceled;
  }

  async function cancel() {
    const { runId } = sending ?? waiting();
    // Before the run has an id, hanging up is the way to cancel it.
    if (!runId) return sending.hangUp.abort();
    if (canceling) return;
    canceling = true;
    update(alerts, notice("Canceling."));
    try {
      const run = await perform("run.cancel", { runId });
      const goesOn = run.state === "working" || WAITING.includes(run.state);
      update(alerts, goesOn && problem("The agent has not stopped this task, so it goes on."));
      // A call that was under way may have asked a question in the meantime.
      if (waiting()?.runId !== runId) return;
      last.state = run.state;
      last.shown.report(run.state, run.agent);
      changed();
    } catch (error) {
      update(alerts, problem(error.message));
    } finally {
      canceling = false;
    }
  }

  function reset() {
    sending?.hangUp.abort();
    last = sending = undefined;
    runs.clear();
    turns.replaceChildren(nothing);
    update(alerts);
  }

  /** Takes up the conversation of an earlier run, and resolves to its skill. */
  async function reopen(runId) {
    reset();
    try {
      let run = await call("run.get", { runId });
      while (run.answeredBy) run = await call("run.get", { runId: run.answeredBy });
      const result = run.result ?? (await fromTask(run));
      if (last || sending) return;
      const shown = add();
      last = { ...run, shown };
      runs.add(runId).add(run.runId);
      shown.take({ ...run, ...result, state: run.state, type: "result" });
      return run.skill;
    } catch (error) {
      update(alerts, problem(error.message));
    }
  }

  return {
    element,
    params,
    send,
    cancel,
    reset,
    reopen,
    has: (runId) => runs.has(runId),
    state: () => ({ busy: Boolean(sending), question: waiting(), runId: last?.runId }),
  };
}

/** The gateway keeps few results, but the agent has the task. Its question can be answered even if it cannot be read. */
async function fromTask({ taskId }) {
  if (!taskId) return {};
  return call("GetTask", { id: taskId }).then(
    ({ artifacts, status }) => ({ artifacts, message: status.message }),
    (error) => ({ error }),
  );
}
