// The interop agent on @a2a-js/sdk 1.x.
import { randomUUID } from "node:crypto";
import { AgentCard, Message, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler, restHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const say = (text, ids) => ({ ...ids, messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });

function setState(bus, ids, state, text) {
  const status = { state: `TASK_STATE_${state}`, message: text && say(text, ids) };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON({ ...ids, status })));
}

function addArtifact(bus, ids, parts, flags = {}) {
  const artifact = { artifactId: "out", parts };
  bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON({ ...ids, artifact, ...flags })));
}

class Executor {
  #tasks = new Map();

  async execute({ userMessage, task, taskId, contextId }, bus) {
    const ids = { taskId, contextId };
    const message = Message.toJSON(userMessage);
    const { text } = message.parts[0];
    console.log("ran", text);
    const behaviour = task ? "answer" : text.split(" ")[0];
    if (behaviour === "message") return bus.publish(AgentEvent.message(Message.fromJSON(say(text, { contextId }))));
    if (!task) this.#tasks.set(taskId, { ids, text });
    const status = { state: "TASK_STATE_SUBMITTED" };
    bus.publish(AgentEvent.task(task ?? Task.fromJSON({ id: taskId, contextId, status, history: [message] })));
    setState(bus, ids, "WORKING");
    switch (behaviour) {
      case "ask":
        return setState(bus, ids, "INPUT_REQUIRED", "Which colour?");
      case "fail":
        return setState(bus, ids, "FAILED", "Out of paint.");
      case "slow":
        return new Promise((stop) => (this.#tasks.get(taskId).stop = stop));
      case "chunks":
        [...text].forEach((character, index, all) =>
          addArtifact(bus, ids, [{ text: character }], { append: index > 0, lastChunk: index === all.length - 1 }),
        );
        break;
      case "answer":
        addArtifact(bus, ids, [{ text: `${this.#tasks.get(taskId).text}: ${text}` }]);
        break;
      case "echo":
        addArtifact(bus, ids, message.parts);
    }
    setState(bus, ids, "COMPLETED");
  }

  async cancelTask(taskId, bus) {
    const { ids, text, stop } = this.#tasks.get(taskId);
    console.log("canceled", text);
    setState(bus, ids, "CANCELED");
    stop?.();
  }
}

const port = Number(process.argv[2]);
const app = express();
for (const kind of ["streaming", "plain", "rest"]) {
  const url = `http://127.0.0.1:${port}/${kind}/`;
  const card = AgentCard.fromJSON({
    name: `js1-${kind}`,
    description: "An interop agent",
    version: "1.0.0",
    supportedInterfaces: [{ url, protocolBinding: kind === "rest" ? "HTTP+JSON" : "JSONRPC", protocolVersion: "1.0" }],
    capabilities: { streaming: kind !== "plain" },
    defaultInputModes: ["*/*"],
    defaultOutputModes: ["*/*"],
    skills: [{ id: `try.js1-${kind}`, name: "Try", description: "Does as it is told", tags: ["test"] }],
  });
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), new Executor());
  app.use(`/${kind}/.well-known/agent-card.json`, agentCardHandler({ agentCardProvider: requestHandler }));
  const handler = kind === "rest" ? restHandler : jsonRpcHandler;
  app.use(`/${kind}`, handler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
}
app.listen(port, "127.0.0.1");
