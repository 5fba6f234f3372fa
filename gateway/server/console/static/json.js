// JSON.parse alone would round a long integer, and turn a payload's 3.0 into 3.

function keeping(pattern) {
  return (_, value, context) =>
    typeof value === "number" && pattern.test(context?.source ?? "") ? JSON.rawJSON(context.source) : value;
}

/** For what is shown: numbers stay numbers, except integers too long for one. */
export function parseAnswer(text) {
  // A reviver makes parsing several times slower, and nearly no answer needs one.
  return JSON.parse(text, /\d{16}/.test(text) ? keeping(/^-?\d{16,}$/) : undefined);
}

/** For what is sent on: every number keeps its spelling. */
export function parseVerbatim(text) {
  return JSON.parse(text, keeping(/\d/));
}
