// The Try it view: a skill, a conversation with it, and the form for the next message.

import { here, rewrite, to } from "./address.js";
import { composer } from "./composer.js";
import { conversation } from "./conversation.js";
import { curl } from "./curl.js";
import { h, update } from "./dom.js";
import { skillPicker } from "./skill-picker.js";
import { copyText, heading } from "./widgets.js";

export function tryView() {
  const [copied, command] = [h("span.faint", { role: "status" }), h("pre", { hidden: true, tabindex: 0 })];
  const calls = conversation(changed);
  const cancel = h("button.cancel", { type: "button", hidden: true, onclick: calls.cancel }, "Cancel");
  const form = composer(send, [h("button.plain.curl", { type: "button", onclick: copy }, "Copy as curl"), cancel]);
  const picker = skillPicker({
    onChange(skill) {
      if (skill?.inputSchema) form.offerPayload(true);
      changed();
    },
    onExample(example) {
      form.fill({ ...form.draft(), [example.trim().startsWith("{") ? "payload" : "text"]: example });
      form.focus();
      card.scrollIntoView({ block: "nearest" });
    },
  });
  let opening;

  function changed() {
    const { busy, question, runId } = calls.state();
    form.mark({ busy, answering: question?.skill === picker.value() });
    const canceling = document.activeElement === cancel;
    cancel.hidden = !busy && !question;
    if (canceling && cancel.hidden) form.focus();
    // With its last run in the address, the conversation outlasts a reload.
    if (here().view === "try") rewrite(to("try", { skill: picker.value(), run: runId ?? opening }));
  }

  function read() {
    const message = picker.check() && form.read();
    return message && { skill: picker.value(), ...message };
  }

  async function send() {
    const { busy, runId } = calls.state();
    // Only a first message may be empty, for a skill that takes nothing.
    const message = !busy && !(runId && form.isEmpty()) && read();
    if (!message) return;
    const draft = form.draft();
    form.fill();
    edited();
    form.focus();
    card.scrollIntoView({ block: "nearest" });
    if (!(await calls.send(message)) && form.isEmpty()) form.fill(draft);
  }

  async function copy() {
    const message = read();
    if (!message) return;
    command.hidden = false;
    update(command, curl("skill.stream", calls.params(message)));
    update(copied, await copyText(command));
  }

  function edited() {
    command.hidden = true;
    update(copied);
  }

  function restart() {
    calls.reset();
    changed();
    form.focus();
  }

  const card = h(
    "section.card.conversation",
    { "aria-label": "Conversation", oninput: edited },
    calls.element,
    form.element,
    copied,
    command,
  );
  return {
    element: h(
      "section.try",
      heading(
        "Try it",
        h("p.faint", "These are real calls to your agents."),
        h("button.end", { type: "button", onclick: restart }, "New conversation"),
      ),
      h("div.split", picker.element, card),
    ),
    async show({ skill, run }) {
      opening = run && !calls.has(run) && !calls.state().busy ? run : undefined;
      const reopened = opening && calls.reopen(opening);
      if (skill) picker.choose(skill);
      picker.load();
      const its = await reopened;
      opening = undefined;
      if (its) picker.choose(its);
      changed();
    },
  };
}
