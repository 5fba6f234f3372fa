// Shows the view that the address names, or the key form once the gateway has answered 401.

import { here } from "./address.js";
import { agentsView } from "./agents.js";
import { forgetKey, savedKey } from "./gateway.js";
import { runsView } from "./runs.js";
import { signInView } from "./sign-in.js";
import { skillsView } from "./skills.js";
import { offerThemes } from "./theme.js";
import { tryView } from "./try.js";

// A view outlives its turn on the screen, so that a call in Try it goes on while its run is being looked at.
const views = new Map([
  ["agents", agentsView()],
  ["skills", skillsView()],
  ["runs", runsView()],
  ["try", tryView()],
]);
const main = document.querySelector("main");
let shown;

function show(view, params) {
  const previous = shown;
  if (view !== previous) {
    previous?.hide?.();
    shown = view;
    main.replaceChildren(view.element);
    const heading = main.querySelector("h1");
    document.title = `${heading.textContent} · a2a-gateway`;
    if (previous) heading.focus();
  }
  view.show(params);
}

function navigate() {
  const { view, params } = here();
  const name = views.has(view) ? view : "agents";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  show(views.get(name), params);
}

function askForKey() {
  removeEventListener("hashchange", navigate);
  document.querySelector("nav").hidden = true;
  show(signInView());
}

addEventListener("hashchange", navigate);
addEventListener("unauthenticated", askForKey, { once: true });
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  main.querySelector("input")?.focus();
});

const forget = document.querySelector("#forget");
forget.hidden = !savedKey();
forget.onclick = () => {
  forgetKey();
  location.reload();
};
offerThemes(document.querySelector("#theme"));
navigate();
