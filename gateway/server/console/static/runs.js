// The Runs view: the filters and the live list, with the chosen run beside it.

import { amend, to } from "./address.js";
import { h, update } from "./dom.js";
import { count, duration, moment, words } from "./format.js";
import { call } from "./gateway.js";
import { poll } from "./poll.js";
import { runPanel } from "./run.js";
import { me } from "./session.js";
import { badge, empty, field, heading, link, loading, pager, pageToken, select } from "./widgets.js";

const STATES = [
  "working",
  "completed",
  "failed",
  "awaiting-approval",
  "input-required",
  "auth-required",
  "answered",
  "rejected",
  "canceled",
  "skipped",
];
const TIMES = ["since", "until"];

export function runsView() {
  const text = () => h("input", { type: "search", placeholder: "Any", maxlength: 256, spellcheck: "false" });
  const time = () => h("input", { type: "datetime-local" });
  const controls = {
    skill: text(),
    agent: text(),
    state: select(Object.fromEntries([["", "Any"], ...STATES.map((state) => [state, words(state)])])),
    caller: text(),
    correlationId: text(),
    since: time(),
    until: time(),
  };
  const live = h("input", { type: "checkbox", checked: true, onchange: watch });
  const [alerts, list] = [h("div"), h("div.card.run-list")];
  const panel = runPanel();
  let params = {};
  let page, stop, watched, typing;

  function query() {
    const given = Object.keys(controls).filter((name) => params[name]?.trim());
    const filters = given.map((name) => [name, TIMES.includes(name) ? Number(params[name]) : params[name].trim()]);
    return Object.fromEntries(params.pages ? [...filters, ["pageToken", pageToken(params)]] : filters);
  }

  function watch() {
    stop?.();
    const asked = query();
    const arrived = (data) => {
      page = data;
      draw();
      return live.checked;
    };
    stop = poll({ seconds: 1, load: () => call("run.list", asked), draw: arrived, alerts });
  }

  function draw() {
    if (!page) return update(list, loading());
    const { runs, nextPageToken } = page;
    const nothing = Object.keys(query()).length
      ? empty("No runs match", "A filter must match the whole name or id. ", link("#runs", "Clear the filters"), ".")
      : empty("No runs yet", "Calls appear here as they happen. Make one under ", link("#try", "Try it"), ".");
    update(list, runs.length ? h("ol", runs.map(row)) : nothing, pager("runs", params, nextPageToken));
  }

  function row(run) {
    const facts = [
      run.agent ?? "no agent",
      run.attempts > 1 && count(run.attempts, "attempt"),
      run.mode !== "real" && words(run.mode),
      run.caller && `for ${run.caller}`,
    ];
    return h(
      "li",
      { "data-key": run.runId },
      h(
        "a.run-row",
        { href: to("runs", { ...params, run: run.runId }), "aria-current": run.runId === params.run && "true" },
        h("strong", run.skill ?? "(no skill)"),
        h("span.outcome", badge(run.state)),
        h("span.faint.route", facts.filter(Boolean).join(" · ")),
        h("span.faint.timing", h("span", duration(run.durationMs)), h("span", moment(run.startedAt))),
      ),
    );
  }

  function filter() {
    const values = Object.entries(controls).map(([name, control]) => [
      name,
      TIMES.includes(name) ? secondsOf(control.value) : control.value,
    ]);
    amend({ ...Object.fromEntries(values), pages: "" });
  }

  const filters = h(
    "div.filters",
    {
      role: "search",
      oninput() {
        clearTimeout(typing);
        typing = setTimeout(filter, 250);
      },
    },
    field("Skill", controls.skill),
    field("Agent", controls.agent),
    field("State", controls.state),
    me.admin && me.name && field("Caller", controls.caller),
    field("Correlation id", controls.correlationId),
    field("From", controls.since),
    field("Before", controls.until),
  );
  const element = h(
    "section.runs",
    heading("Runs", h("label.live", live, "Live")),
    filters,
    alerts,
    h("div.split", list, panel.element),
  );

  return {
    element,
    show(given) {
      const closed = params.run && !given.run;
      const lastRow = list.querySelector("[aria-current]");
      params = given;
      for (const [name, control] of Object.entries(controls)) {
        if (!TIMES.includes(name)) control.value = params[name] ?? "";
        // Setting even an empty value would wipe a date that is half typed.
        else if (control !== document.activeElement) control.value = localTime(params[name]);
      }
      if (watched !== JSON.stringify(query())) {
        watched = JSON.stringify(query());
        page = undefined;
        watch();
      }
      element.classList.toggle("opened", Boolean(params.run));
      draw();
      panel.show(params.run);
      if (closed) lastRow?.focus();
    },
    escape(event) {
      if (!params.run) return;
      event.preventDefault();
      amend({ run: "" });
    },
    hide() {
      clearTimeout(typing);
      stop();
      panel.show(undefined);
      watched = undefined;
    },
  };
}

// A year that is still being typed lies before 1970, and is no filter yet.
const secondsOf = (local) => Math.max(new Date(local) / 1000 || 0, 0);

function localTime(seconds) {
  const date = new Date(seconds * 1000);
  return date > 0 ? new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
}
