// Says in words why a run went where it did, and where its time went.

import { count, duration, lasted, listed } from "./format.js";
import { unanswered } from "./spans.js";

export function whyThere(run, spans) {
  if (!run.rule) {
    if (run.mode === "replay" && run.agent) return `The call was answered from a recording of ${run.agent}.`;
    return run.endedAt ? "The call ended before any agent was chosen." : "No agent has been chosen yet.";
  }
  const attempts = spans.filter((span) => span.kind === "attempt");
  const sentences = [run.rationale];
  const last = attempts.at(-1);
  const failed = attempts.slice(0, -1);
  const others = [...new Set(failed.map(({ agent }) => agent))].filter((agent) => agent !== last.agent);
  if (last && unanswered(last) && last.outcome !== "CANCELED") {
    sentences.push(`${count(attempts.length, "attempt")} at ${listed([...others, last.agent])} brought no answer.`);
  } else if (others.length) {
    sentences.push(`No answer came from ${listed(others)}, so the call failed over to ${last.agent}.`);
  } else if (failed.length) {
    sentences.push(`It was sent again after ${count(failed.length, "attempt")} with no answer.`);
  }
  if (!attempts.length && run.mode !== "real") sentences.push(`In the mode ${run.mode}, it was not called.`);
  return sentences.join(" ");
}

export function whySlow(run, spans) {
  const sum = (test) => spans.filter(test).reduce((ms, span) => ms + span.ms, 0);
  const shares = [
    [`at ${run.agent}`, sum((span) => span.kind === "attempt" && !unanswered(span))],
    ["in attempts with no answer", sum(unanswered)],
    ["waiting to retry", sum((span) => span.kind === "wait")],
    ["queued for a free slot", sum((span) => span.kind === "queue")],
  ];
  const total = lasted(run);
  shares.push(["outside any attempt", total - shares.reduce((ms, [, share]) => ms + share, 0)]);
  const notable = shares.filter(([, ms]) => ms > total / 100).sort((a, b) => b[1] - a[1]);
  const steps = spans.filter((span) => span.kind === "step");
  const slowest = steps.length > 1 && steps.reduce((a, b) => (b.ms > a.ms ? b : a));
  const parts = listed(notable.map(([where, ms]) => `${duration(ms)} ${where}`));
  return [
    `It ${run.endedAt ? "took" : "has taken"} ${duration(total)}`,
    notable.length > 1 ? `: ${parts}.` : notable.length ? `, spent ${notable[0][0]}.` : ".",
    slowest ? ` The slowest step was ${slowest.id}, with ${duration(slowest.ms)}.` : "",
  ].join("");
}
