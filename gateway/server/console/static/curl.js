// A call as a command for a POSIX shell.

import { envelope } from "./gateway.js";
import { ENDPOINT, savedKey } from "./session.js";

export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// A terminal acts on control characters even between quotes. In JSON they can be spelled out.
const spelled = (json) =>
  json.replace(
    /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu,
    (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export const curl = (method, params, address = ENDPOINT) => post(address, envelope(method, params));

export function post(address, body) {
  const lines = [
    `curl --no-buffer ${quoted(address)}`,
    savedKey() && '-H "Authorization: Bearer $A2A_GATEWAY_KEY"',
    "-H 'Content-Type: application/json'",
    `--data-raw ${quoted(spelled(body))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
