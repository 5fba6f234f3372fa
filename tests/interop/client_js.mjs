// The interop client on @a2a-js/sdk. Its argument is the version of A2A: 1.0 or 0.3.
import { createInterface } from "node:readline";
import { Message, SendMessageRequest, StreamResponse, Task } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";
import { ClientFactory as ClientFactory03 } from "a2a-js-sdk-03/client";

const same = (value) => value;
const sdk = {
  "1.0": {
    factory: new ClientFactory(),
    request: SendMessageRequest.fromJSON,
    event: StreamResponse.toJSON,
    result: (value) => ("messageId" in value ? { message: Message.toJSON(value) } : { task: Task.toJSON(value) }),
  },
  0.3: { factory: new ClientFactory03(), request: same, event: same, result: same },
}[process.argv[2]];

async function call({ url, streaming, method, params, firstOnly }) {
  const client = await sdk.factory.createFromUrl(url);
  if (method === "get") return [sdk.result(await client.getTask(params))];
  if (method === "cancel") return [sdk.result(await client.cancelTask(params))];
  if (!streaming) return [sdk.result(await client.sendMessage(sdk.request(params)))];
  const events = [];
  const connection = new AbortController();
  for await (const event of client.sendMessageStream(sdk.request(params), { signal: connection.signal })) {
    events.push(sdk.event(event));
    if (firstOnly) break;
  }
  connection.abort();
  return events;
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await call(JSON.parse(line)).then(
    (events) => ({ events }),
    (error) => ({ error: String(error) }),
  );
  console.log(JSON.stringify(reply));
}
