// A live, searchable list that draws one page at a time, however long it is.

import { amend } from "./address.js";
import { h, update } from "./dom.js";
import { number } from "./format.js";
import { poll } from "./poll.js";
import { empty, heading, loading, table } from "./widgets.js";

const PAGE = 50;

/** `load` gives `{items, summary}`. Each item has a `key`, the `terms` that find it, and a function for its `cells`. */
export function catalog({ title, hint, columns, load, nothing }) {
  const noun = title.toLowerCase();
  const search = h("input", { type: "search", placeholder: hint, "aria-label": `Search ${noun}` });
  const [summary, alerts, list] = [h("p.faint"), h("div"), h("div.card", loading())];
  let items, stop;
  let start = 0;

  function draw() {
    if (!items) return;
    const query = search.value.trim();
    const lowered = query.toLowerCase();
    const found = items.filter((item) => item.terms.includes(lowered));
    // A link names one item, which must not be pages behind others that only contain its name.
    found.sort((a, b) => (b.key === query) - (a.key === query));
    if (start >= found.length) start = 0;
    const rows = found.slice(start, start + PAGE).map(({ key, cells }) => ({ key, cells: cells() }));
    if (!items.length) update(list, nothing());
    else if (!rows.length) update(list, empty(`No ${noun} match`, "Shorten or clear the search."));
    else update(list, table(noun, columns, rows), found.length > PAGE && pager(found.length));
  }

  function pager(total) {
    function button(text, target) {
      const onclick = () => {
        start = target;
        draw();
        scrollTo(0, 0);
      };
      return h("button", { type: "button", onclick, disabled: target < 0 || target >= total }, text);
    }
    const range = `${number(start + 1)}–${number(Math.min(start + PAGE, total))} of ${number(total)}`;
    return h("footer.pager", h("span.faint", range), button("Previous", start - PAGE), button("Next", start + PAGE));
  }

  function arrived(data) {
    items = data.items.map((item) => ({ ...item, terms: item.terms.flat().join("\n").toLowerCase() }));
    update(summary, data.summary);
    draw();
  }

  search.oninput = () => amend({ q: search.value });
  return {
    element: h("section", heading(title, summary, search), alerts, list),
    show({ q = "" }) {
      search.value = q;
      start = 0;
      draw();
      stop ??= poll({ seconds: 3, load, draw: arrived, alerts });
    },
    hide() {
      stop();
      stop = undefined;
    },
  };
}
