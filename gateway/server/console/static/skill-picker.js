// Finds the skill for Try it, and says what it does and takes.

import { json } from "./content.js";
import { h, update } from "./dom.js";
import { call } from "./gateway.js";
import { field, problem } from "./widgets.js";

const MATCHES = 8;

/** `onChange` gets the skill's entry, if it has one. `onExample` gets the example that was pressed. */
export function skillPicker({ onChange, onExample }) {
  const placeholder = "A name, or what you need done";
  const input = h("input", { type: "search", required: true, spellcheck: "false", maxlength: 256, placeholder });
  const [about, alerts] = [h("div.about"), h("div")];
  const value = () => input.value.trim();
  const entry = () => skills.find(({ id }) => id === value());
  let skills = [];
  let typing;

  function choose(id) {
    input.value = id;
    draw();
  }

  function draw() {
    const [asked, skill] = [value(), entry()];
    onChange(skill);
    update(about, skill ? describe(skill) : list(asked));
    clearTimeout(typing);
    if (!asked) return;
    typing = setTimeout(async () => {
      // A name that does not resolve is a refusal in the gateway's log, so half-typed ones are only searched for.
      const more = skill
        ? call("skill.resolve", { skill: asked }).then(({ rationale }) => describe(skill, rationale))
        : call("skill.search", { query: asked, limit: MATCHES }).then((found) => list(asked, found.skills));
      const content = await more.catch(({ message }) => (skill ? describe(skill, message) : list(asked)));
      if (asked === value()) update(about, content);
    }, 150);
  }

  function list(asked, ranked = []) {
    const named = skills.filter(({ id }) => id.toLowerCase().includes(asked.toLowerCase())).slice(0, MATCHES);
    const found = [...new Map([...named, ...ranked].map((skill) => [skill.id, skill])).values()].slice(0, MATCHES);
    function choice({ id, description }) {
      function onclick() {
        choose(id);
        input.focus();
      }
      const button = h(
        "button.choice",
        { type: "button", onclick },
        h("strong", id),
        description !== id && h("span.faint.clamp", description),
      );
      return h("li", { "data-key": id }, button);
    }
    return found.length ? h("ul", { "aria-label": "Skills" }, found.map(choice)) : h("p.faint", "No skill matches.");
  }

  function describe({ id, description, examples = [], inputModes, inputSchema }, route) {
    const example = (text) =>
      h("li", h("button.choice", { type: "button", onclick: () => onExample(text) }, h("span.clamp", text)));
    return [
      description !== id && h("p", description),
      h("p.faint.route", route),
      examples.length > 0 && h("section", h("h3", "Examples"), h("ul", examples.slice(0, MATCHES).map(example))),
      inputModes && h("section", h("h3", "Takes"), h("p", inputModes.join(", "))),
      inputSchema && h("section", h("h3", "Schema of the payload"), json(inputSchema)),
    ];
  }

  input.oninput = draw;
  return {
    element: h("div.card.picker", field("Skill", input), alerts, about),
    value,
    choose,
    check: () => input.reportValidity(),
    async load() {
      try {
        ({ skills } = await call("skill.list"));
        update(alerts);
        draw();
      } catch (error) {
        update(alerts, problem(error.message));
      }
    },
  };
}
