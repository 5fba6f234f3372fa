// The pieces that several views share.

import { h } from "./dom.js";
import { words } from "./format.js";

const TONES = new Map([
  ...["healthy", "completed"].map((state) => [state, "good"]),
  ...["working", "started"].map((state) => [state, "busy"]),
  ...["degraded", "input-required", "auth-required"].map((state) => [state, "warn"]),
  ...["canceled", "CANCELED", "skipped"].map((state) => [state, "idle"]),
]);

export const toneOf = (state) => TONES.get(state) ?? "bad";
export const badge = (state) => h(`span.badge.${toneOf(state)}`, words(state));
export const tag = (text) => h("span.tag", text);
export const link = (href, ...text) => h("a", { href }, text);
export const problem = (...text) => h("p.problem", { role: "alert" }, text);
export const empty = (title, ...advice) => h("div.empty", h("h2", title), h("p", advice));
export const loading = () => h("div.empty.loading", { role: "status" }, h("p", "Loading…"));

export function heading(title, ...rest) {
  return h("header.heading", h("h1", { tabindex: -1 }, title), rest);
}

export function field(label, control, hint) {
  return h("label.field", h("span", label, hint && h("small", ` ${hint}`)), control);
}

/** Each row is `{key, cells}`. A cell carries its column's name, which a narrow screen shows beside it. */
export function table(name, columns, rows) {
  const cell = (content, index) => h("td", { "data-column": columns[index] }, h("div", content));
  return h(
    `table.${name}`,
    h(
      "thead",
      h(
        "tr",
        columns.map((column) => h("th", { scope: "col" }, column)),
      ),
    ),
    h(
      "tbody",
      rows.map(({ key, cells }) => h("tr", { "data-key": key }, cells.map(cell))),
    ),
  );
}

/** A result's text, data, files and error. */
export function answer({ text, data, error, artifacts = [] }) {
  const files = artifacts.flatMap(({ parts }) => parts).filter((part) => "raw" in part || "url" in part);
  return [
    error && problem(error.message),
    text && h("pre.prose", { tabindex: 0 }, text),
    data !== null && h("pre", { tabindex: 0 }, JSON.stringify(data, null, 2)),
    files.map((file) => h("p.faint", "File: ", [file.filename, file.mediaType, file.url].filter(Boolean).join(" · "))),
  ].filter(Boolean);
}
