// Asks for a key, and keeps it only once the gateway has accepted it.

import { h, update } from "./dom.js";
import { call, forgetKey, savedKey, saveKey } from "./gateway.js";
import { field, heading, problem } from "./widgets.js";

export function signInView() {
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const alerts = h("div", savedKey() && problem("The gateway no longer accepts this tab's key. Enter a current one."));
  forgetKey();

  async function submit(event) {
    event.preventDefault();
    const key = input.value.trim();
    try {
      if (!/^[ -~]+$/.test(key)) throw new Error("A key has only printable ASCII characters. Paste it again.");
      await call("run.list", { pageSize: 1 }, key);
      saveKey(key);
      location.reload();
    } catch (error) {
      const refused = error.reason === "UNAUTHENTICATED";
      update(
        alerts,
        problem(refused ? "The gateway does not accept that key. Check it and try again." : error.message),
      );
      input.select();
    }
  }

  const element = h(
    "form.card.sign-in",
    { onsubmit: submit },
    heading("Enter your key"),
    h(
      "p.faint",
      "Use a key from ",
      h("code", "[callers]"),
      " in agents.toml, or a token. You will see what it may see.",
    ),
    field("Key", input),
    alerts,
    h("button.primary", "Open the console"),
    h("p.faint", "The key is kept for this tab only."),
  );
  return { element, show: () => input.focus() };
}
