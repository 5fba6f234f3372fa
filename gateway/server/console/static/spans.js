// Turns a run's timeline into spans, each with a `kind`, a start `at` and a length `ms`.

import { lasted } from "./format.js";

export function spansOf(run) {
  const total = lasted(run);
  const spans = [];
  const openSteps = new Map();
  const tried = new Set();
  for (const entry of run.timeline) {
    // A step is on the timeline twice: when it begins and when it ends.
    const begun = entry.kind === "step" && openSteps.get(entry.id);
    if (begun && entry.state !== "working") {
      Object.assign(begun, entry, { at: begun.at, ms: entry.at - begun.at, open: false });
      openSteps.delete(entry.id);
      continue;
    }
    const open = entry.kind === "step" ? entry.state === "working" : entry.kind === "attempt" && !entry.outcome;
    // A wait is recorded at its planned length, which a cancel can cut short.
    const rest = Math.max(total - entry.at, 0);
    const span = {
      ...entry,
      open,
      ms: open ? rest : entry.kind === "wait" ? Math.min(entry.ms, rest) : (entry.ms ?? 0),
    };
    if (entry.kind === "step" && open) openSteps.set(entry.id, span);
    if (entry.kind === "attempt") {
      if (tried.size) span.move = tried.has(entry.replica) ? "retry" : "failover";
      tried.add(entry.replica);
    }
    spans.push(span);
  }
  return spans;
}

/** An attempt that brought no answer has a failure's reason as its outcome, and that failure's message. */
export const unanswered = (span) => span.kind === "attempt" && "message" in span;
