// The Approvals view: the calls that wait for this key's decision, each with all that it would send.

import { amend } from "./address.js";
import { json, parts } from "./content.js";
import { h, update } from "./dom.js";
import { listed, moment } from "./format.js";
import { call, perform } from "./gateway.js";
import { poll } from "./poll.js";
import { empty, field, heading, loading, notice, pager, pageToken, problem, tag } from "./widgets.js";

const AIMING_TIME = 500;

export function approvalsView() {
  const [alerts, feedback, list] = [h("div"), h("div", { tabindex: -1 }), h("div.overview")];
  let params, stop, deciding;
  let order = [];
  let shifted = -Infinity;

  function draw({ approvals, nextPageToken }) {
    if (!approvals.length && params.pages) return amend({ pages: "" });
    // A card must not slide under the pointer, so new ones go last.
    const byId = new Map(approvals.map((held) => [held.runId, held]));
    const staying = order.filter((runId) => byId.has(runId));
    if (staying.length < order.length) shifted = performance.now();
    order = [...new Set([...staying, ...byId.keys()])];
    const cards = order.map((runId) => card(byId.get(runId)));
    const nothing = h("div.card", empty("Nothing waits for you", "Calls that need your approval appear here."));
    update(list, cards.length ? cards : nothing, pager("approvals", params, nextPageToken));
  }

  function card(held) {
    const { runId, skill, caller, user, agents, rules, startedAt, expiresAt } = held;
    const button = (selector, label, approve) =>
      h(selector, { type: "button", onclick: (event) => decide(event, held, approve) }, label);
    const from = [caller || "An anonymous caller", user && `for ${user}`].filter(Boolean).join(" ");
    return h(
      "article.card.approval",
      { "data-key": runId },
      h("header", h("h2", skill ?? "(no skill)"), rules.map(tag), held.mode !== "real" && tag(held.mode)),
      h(
        "p.faint",
        `${from} asked at ${moment(startedAt)}. It would go to ${listed(agents, "disjunction")}, and expires at ${moment(expiresAt)}.`,
      ),
      h("div", parts(held.parts)),
      h("details", h("summary", "The whole request"), json({ ...held, text: undefined, payload: undefined })),
      h(
        "div.actions",
        field("Reason", h("input", { maxlength: 500 }), "optional"),
        button("button.primary", "Approve", true),
        button("button", "Deny", false),
      ),
    );
  }

  async function decide(event, { runId, skill }, approve) {
    // When a card goes the next moves up, and must not take a click that was meant for the first.
    const stray = event.detail > 1 || (event.detail === 1 && performance.now() - shifted < AIMING_TIME);
    if (deciding || stray) return;
    deciding = true;
    const reason = event.currentTarget.parentElement.querySelector("input").value.trim() || undefined;
    try {
      await perform("approval.decide", { runId, approve, reason });
      update(feedback, notice(`You ${approve ? "approved" : "denied"} the call to ${skill ?? "an agent"}.`));
    } catch (error) {
      update(feedback, problem(error.message));
    }
    deciding = false;
    feedback.focus();
    if (stop) watch();
  }

  function watch() {
    stop?.();
    stop = poll({ seconds: 2, load: () => call("approval.list", { pageToken: pageToken(params) }), draw, alerts });
  }

  return {
    element: h(
      "section",
      heading("Approvals", h("p.faint", "None of these calls has been sent.")),
      alerts,
      feedback,
      list,
    ),
    show(given) {
      params = given;
      order = [];
      update(feedback);
      update(list, loading());
      watch();
    },
    hide() {
      stop();
      stop = undefined;
    },
  };
}
