// The official TypeScript MCP client: 1.x with sessions, or 2.x in the stateless generation.
import { EventEmitter, once } from "node:events";
import { serve } from "./lines.mjs";

const old = process.argv[2] === "1";
const sdk = old
  ? {
      ...(await import("@modelcontextprotocol/sdk/client/index.js")),
      ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      ...(await import("@modelcontextprotocol/sdk/types.js")),
    }
  : await import("@modelcontextprotocol/client");
const waiting = new Map();

async function converse({ url, skill, streaming, text }, signal, turns) {
  const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: { pin: "2026-07-28" } } };
  const client = new sdk.Client({ name: "interop", version: "1" }, options);
  client.setRequestHandler(old ? sdk.ElicitRequestSchema : "elicitation/create", async ({ params }) => {
    waiting.set(text, turns);
    turns.emit("outcome", { state: "input-required", text: params.message, ids: { call: text } });
    const [answer] = await once(turns, "answer");
    return { action: "accept", content: { [Object.keys(params.requestedSchema.properties)[0]]: answer } };
  });
  await client.connect(new sdk.StreamableHTTPClientTransport(new URL(url)));
  let events = 0;
  const how = { signal, onprogress: streaming ? () => events++ : undefined };
  const request = { name: skill, arguments: { text } };
  const result = await (old ? client.callTool(request, undefined, how) : client.callTool(request, how));
  await client.close();
  const state = result.isError ? "failed" : "completed";
  turns.emit("outcome", { state, text: result.content[0].text, data: result.structuredContent, events });
}

await serve(async (command, signal) => {
  const turns = waiting.get(command.ids.call) ?? new EventEmitter();
  const outcome = once(turns, "outcome");
  if (command.ids.call) turns.emit("answer", command.text);
  else converse(command, signal, turns).catch((error) => turns.emit("error", error));
  return (await outcome)[0];
});
