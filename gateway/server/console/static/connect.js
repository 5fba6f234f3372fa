// The Connect view: what an MCP, chat or A2A client needs to reach this gateway, ready to copy.

import { amend } from "./address.js";
import { curl, post, quoted } from "./curl.js";
import { h, update } from "./dom.js";
import { call } from "./gateway.js";
import { poll } from "./poll.js";
import { ENDPOINT, savedKey } from "./session.js";
import { copyText, heading, loading } from "./widgets.js";

const SUGGESTIONS = 50;

export function connectView() {
  const input = h("input", {
    type: "search",
    list: "connect-skills",
    "aria-label": "Skill",
    spellcheck: "false",
    maxlength: 256,
  });
  const [suggestions, alerts, body] = [h("datalist", { id: "connect-skills" }), h("div"), h("div.connect", loading())];
  const advice = h("p.faint");
  let skills, stop;

  function draw() {
    if (!skills) return;
    const typed = input.value.trim();
    input.placeholder = `Skill, such as ${skills[0]?.id ?? "SKILL"}`;
    const found = skills.filter(({ id }) => id.includes(typed)).slice(0, SUGGESTIONS);
    update(
      suggestions,
      found.map(({ id }) => h("option", { value: id })),
    );
    update(
      advice,
      savedKey() && ["Set ", h("code", "A2A_GATEWAY_KEY"), " to your key, or put it in that name's place."],
    );
    update(body, clients(typed || (skills[0]?.id ?? "SKILL")).map(card));
  }

  function arrived(listing) {
    skills = listing.skills;
    draw();
    return false;
  }

  input.oninput = () => amend({ skill: input.value });
  return {
    element: h("section", heading("Connect", advice, input), suggestions, alerts, body),
    show({ skill = "" }) {
      input.value = skill;
      draw();
      stop ??= poll({ seconds: 3, load: () => call("skill.list"), draw: arrived, alerts });
    },
    hide() {
      stop();
      stop = undefined;
    },
  };
}

function clients(skill) {
  const headers = savedKey() ? { Authorization: "Bearer ${A2A_GATEWAY_KEY}" } : undefined;
  const servers = { mcpServers: { gateway: { type: "http", url: `${ENDPOINT}mcp`, headers } } };
  const address = `${ENDPOINT}skills/${encodeURIComponent(skill)}/`;
  const message = { messageId: "m-1", role: "ROLE_USER", parts: [{ text: "Hello" }] };
  const chat = { model: skill, messages: [{ role: "user", content: "Hello" }] };
  return [
    [
      "MCP",
      "Each skill is a tool.",
      {
        "MCP settings": JSON.stringify(servers, null, 2),
        "Command for a client that only starts programs": `a2a-gateway mcp --url ${quoted(ENDPOINT)}`,
      },
    ],
    [
      "Chat",
      "Each skill is a model, for any client of OpenAI's chat completions.",
      {
        "Base URL": `${ENDPOINT}v1`,
        "Chat request": post(`${ENDPOINT}v1/chat/completions`, JSON.stringify(chat)),
      },
    ],
    [
      "A2A",
      "Each skill is an agent, in versions 1.0 and 0.3.",
      {
        "Agent card": `${address}.well-known/agent-card.json`,
        "A2A request": curl("SendMessage", { message }, address),
      },
    ],
    [
      "JSON-RPC",
      "The gateway's own methods.",
      {
        "JSON-RPC request": curl("skill.execute", { skill, content: "Hello" }),
        "List of methods": curl("rpc.discover", {}),
      },
    ],
  ];
}

function card([title, about, snippets]) {
  async function onclick({ currentTarget: button }) {
    update(button.previousSibling, await copyText(button.closest("figure").lastChild));
  }
  function snippet([name, text]) {
    const button = h("button.plain", { type: "button", onclick, "aria-label": `Copy ${name}` }, "Copy");
    return h("figure", h("figcaption", h("h3", name), h("span.faint", { role: "status" }), button), h("pre", text));
  }
  return h("section.card", h("h2", title), h("p.faint", about), Object.entries(snippets).map(snippet));
}
