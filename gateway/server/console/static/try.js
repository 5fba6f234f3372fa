// The Try it view: the form that makes a call.

import { to } from "./address.js";
import { conversation } from "./conversation.js";
import { curl } from "./curl.js";
import { h, update } from "./dom.js";
import { call } from "./gateway.js";
import { parseVerbatim } from "./json.js";
import { field, heading, problem } from "./widgets.js";

const SUGGESTIONS = 50;

export function tryView() {
  const skill = h("input", {
    list: "skills",
    required: true,
    autocomplete: "off",
    spellcheck: "false",
    maxlength: 256,
  });
  const content = h("textarea", { rows: 5 });
  const payload = h("textarea.code", { rows: 3, spellcheck: "false", placeholder: '{"key": "value"}' });
  const [suggestions, route, alerts] = [h("datalist", { id: "skills" }), h("p.faint.route"), h("div")];
  const [copied, command] = [h("span.faint", { role: "status" }), h("pre", { hidden: true, tabindex: 0 })];
  const sendButton = h("button.primary", { title: "Ctrl+Enter" }, "Send");
  // A button that is really disabled would drop the keyboard's focus.
  const calls = conversation((busy) => (sendButton.ariaDisabled = String(busy)));
  let skills = [];
  let typing;

  function suggest() {
    const typed = skill.value.trim().toLowerCase();
    const found = skills.filter(({ id }) => id.toLowerCase().includes(typed)).slice(0, SUGGESTIONS);
    update(
      suggestions,
      found.map(({ id }) => h("option", { value: id })),
    );
  }

  async function explain() {
    const asked = skill.value.trim();
    const resolving =
      asked &&
      call("skill.resolve", { skill: asked }).then(
        ({ rationale }) => rationale,
        ({ message }) => message,
      );
    const said = await resolving;
    if (asked !== skill.value.trim()) return;
    update(route, said);
    content.placeholder = skills.find(({ id }) => id === asked)?.examples?.[0] ?? "";
  }

  /** The call's params, or nothing once the form has said what is wrong with them. */
  function read() {
    update(alerts);
    if (!form.reportValidity()) return;
    const text = payload.value.trim();
    try {
      if (text && !text.startsWith("{")) throw new Error("it must begin with {");
      return {
        skill: skill.value.trim(),
        content: content.value || undefined,
        payload: text ? parseVerbatim(text) : undefined,
      };
    } catch (error) {
      update(alerts, problem(`The payload is not a JSON object: ${error.message}. Correct it, or leave it empty.`));
      payload.focus();
    }
  }

  function submit(event) {
    event.preventDefault();
    const params = sendButton.ariaDisabled !== "true" && read();
    if (params) calls.begin(params);
  }

  async function copy() {
    const params = read();
    if (!params) return;
    command.hidden = false;
    update(command, curl("skill.stream", params));
    try {
      await navigator.clipboard.writeText(command.textContent);
      update(copied, "Copied.");
    } catch {
      // Browsers offer the clipboard only over HTTPS and on loopback.
      getSelection().selectAllChildren(command);
      update(copied, "Copy the selected text.");
    }
  }

  function edited(event) {
    command.hidden = true;
    update(copied);
    if (event.target !== skill) return;
    history.replaceState(null, "", to("try", { skill: skill.value }));
    suggest();
    update(route);
    clearTimeout(typing);
    // Each name that does not resolve is a refusal in the gateway's log, so half-typed ones are not asked about.
    if (skills.some(({ id }) => id === skill.value.trim())) typing = setTimeout(explain, 150);
  }

  skill.onchange = explain;
  const form = h(
    "form.card.call",
    {
      onsubmit: submit,
      oninput: edited,
      onkeydown: (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(event)),
    },
    h("div", field("Skill", skill), suggestions, route),
    field("Text", content),
    field("Payload", payload, "optional, a JSON object"),
    alerts,
    h("div.actions", sendButton, h("button", { type: "button", onclick: copy }, "Copy as curl"), copied),
    command,
  );

  return {
    element: h(
      "section.try",
      heading("Try it", h("p.faint", "These are real calls to your agents.")),
      h("div.split", form, calls.element),
    ),
    async show(params) {
      if (params.skill) skill.value = params.skill;
      try {
        ({ skills } = await call("skill.list"));
        update(alerts);
        if (skills.length) skill.placeholder = `Such as ${skills[0].id}`;
        suggest();
        await explain();
      } catch (error) {
        update(alerts, problem(error.message));
      }
    },
  };
}
