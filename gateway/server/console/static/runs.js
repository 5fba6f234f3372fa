// The Runs view: the filters and the live list, with the chosen run beside it.

import { amend, to } from "./address.js";
import { h, update } from "./dom.js";
import { count, duration, lasted, moment, words } from "./format.js";
import { call } from "./gateway.js";
import { poll } from "./poll.js";
import { runPanel } from "./run.js";
import { badge, empty, field, heading, link, loading } from "./widgets.js";

const STATES = ["working", "completed", "failed", "input-required", "auth-required", "rejected", "canceled", "skipped"];

export function runsView() {
  const text = () => h("input", { type: "search", placeholder: "Any", maxlength: 256, spellcheck: "false" });
  const states = STATES.map((value) => h("option", { value }, words(value)));
  const controls = {
    skill: text(),
    agent: text(),
    state: h("select", h("option", { value: "" }, "Any"), states),
    correlationId: text(),
  };
  const live = h("input", { type: "checkbox", checked: true, onchange: watch });
  const [alerts, list] = [h("div"), h("div.card.run-list")];
  const panel = runPanel();
  let params = {};
  let page, stop, watched, typing;

  function query() {
    const names = [...Object.keys(controls), "pageToken"];
    return Object.fromEntries(names.map((name) => [name, params[name]?.trim()]).filter(([, value]) => value));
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
    const newest = params.pageToken && link(to("runs", { ...params, pageToken: "" }), "Newest");
    const older = nextPageToken && link(to("runs", { ...params, pageToken: nextPageToken }), "Older");
    const nothing = Object.keys(query()).length
      ? empty("No runs match", "A filter must match the whole name or id. ", link("#runs", "Clear the filters"), ".")
      : empty("No runs yet", "Calls appear here as they happen. Make one under ", link("#try", "Try it"), ".");
    update(
      list,
      runs.length ? h("ol", runs.map(row)) : nothing,
      newest || older ? h("footer.pager", newest, older) : null,
    );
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
        h("span.faint.timing", h("span", duration(lasted(run))), h("span", moment(run.startedAt))),
      ),
    );
  }

  function filter() {
    const values = Object.entries(controls).map(([name, control]) => [name, control.value]);
    amend({ ...Object.fromEntries(values), pageToken: "" });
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
    field("Correlation id", controls.correlationId),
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
      for (const [name, control] of Object.entries(controls)) control.value = params[name] ?? "";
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
    hide() {
      clearTimeout(typing);
      stop();
      panel.show(undefined);
      watched = undefined;
    },
  };
}
