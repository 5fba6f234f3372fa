// What was sent and what came back: text, data and files.

import { h } from "./dom.js";
import { size } from "./format.js";
import { problem } from "./widgets.js";

export const prose = (text) => h("pre.prose", { tabindex: 0 }, text);
export const json = (value) => h("pre", { tabindex: 0 }, JSON.stringify(value, null, 2));

/** A2A parts in order, with the chunks of a text joined. */
export function parts(given) {
  const joined = [];
  for (const part of given) {
    const last = joined.at(-1);
    if (last && "text" in last && "text" in part) last.text += part.text;
    else joined.push({ ...part });
  }
  return joined
    .map((part) => ("text" in part ? part.text && prose(part.text) : "data" in part ? json(part.data) : file(part)))
    .filter(Boolean);
}

/** All that a result holds, and once only, after whatever was `streamed` and is not in it. */
export function answer({ text, data, error, artifacts = [], message }, streamed = new Map()) {
  const blocks = [];
  const seen = new Set([bare(error?.message ?? "")]);
  const identity = (part) => ("text" in part ? bare(part.text) : JSON.stringify([part.data, part.raw, part.url]));

  function add(block, always) {
    const said = bare(textOf(block));
    const fresh = block.filter((part) => always || !seen.has("text" in part ? said : identity(part)));
    blocks.push(fresh);
    seen.add(said);
    for (const part of block) if (!("text" in part)) seen.add(identity(part));
  }

  const final = new Set(artifacts.map(({ artifactId }) => artifactId));
  const earlier = [...streamed].filter(([id]) => !final.has(id)).map(([, block]) => block);
  for (const block of earlier) add(block, true);
  // A workflow's result repeats what its last step streamed.
  for (const artifact of artifacts) add(artifact.parts, !earlier.length);
  seen.add(bare(textOf(artifacts.flatMap((artifact) => artifact.parts))));
  add([{ text: text ?? "" }]);
  // Beside a result's own text, that of the last message may be mere progress.
  add((message?.parts ?? []).filter((part) => text === undefined || !("text" in part)));
  if (data !== null && data !== undefined) add([{ data }]);
  return [blocks.map(parts), error && problem(error.message)];
}

const textOf = (block) => block.map((part) => part.text ?? "").join("");
const bare = (text) => text.replace(/\s/g, "");

/** An agent's file never gets the console's origin: it is shown only as an image, and saved only as plain bytes. */
function file({ raw, url, filename, mediaType }) {
  const facts = [mediaType, raw !== undefined && size(Math.floor(raw.replace(/=+$/, "").length * 0.75))];
  const image = raw && /^image\/[\w.+-]+$/.test(mediaType ?? "");
  const onclick = () => save(raw, filename || "file");
  return h(
    "figure.file",
    image && h("img", { src: `data:${mediaType};base64,${standard(raw)}`, alt: filename || "An image" }),
    h(
      "figcaption",
      h("strong", filename || "File"),
      h("span.faint", facts.filter(Boolean).join(" · ")),
      raw === undefined ? address(url) : h("button.plain", { type: "button", onclick }, "Save"),
    ),
  );
}

function address(url) {
  const parsed = URL.parse(url);
  // Even a download link can be opened in a tab, so one to this origin is not offered.
  const safe = parsed && /^https?:$/.test(parsed.protocol) && parsed.origin !== location.origin;
  return safe ? h("a", { href: parsed.href, target: "_blank", rel: "noopener noreferrer" }, url) : h("code", url);
}

const standard = (base64) => base64.replaceAll("-", "+").replaceAll("_", "/");

function save(raw, name) {
  const bytes = Uint8Array.from(atob(standard(raw)), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
