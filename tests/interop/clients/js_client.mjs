// The interop client on @a2a-js/sdk. Its arguments are the version of A2A, 1.0 or 0.3, and for 1.0 perhaps "HTTP+JSON".
import { Message, SendMessageRequest, StreamResponse, Task } from "@a2a-js/sdk";
import { ClientFactory, RestTransportFactory } from "@a2a-js/sdk/client";
import { ClientFactory as ClientFactory03 } from "a2a-js-sdk-03/client";
import { serve } from "./lines.mjs";

const same = (value) => value;
const sdk = {
  "1.0": {
    factory: new ClientFactory(process.argv[3] && { transports: [new RestTransportFactory()] }),
    request: SendMessageRequest.fromJSON,
    event: StreamResponse.toJSON,
    result: (value) => ("messageId" in value ? { message: Message.toJSON(value) } : { task: Task.toJSON(value) }),
  },
  0.3: { factory: new ClientFactory03(), request: same, event: same, result: same },
}[process.argv[2]];

async function call({ url, streaming, method, params, first_only: firstOnly }) {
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

await serve(call);
