// A client's side of the pipe to the driver: a line of JSON for each command, and one for each reply.
import { createInterface } from "node:readline";

// Runs `await call(command, signal)` for each command, side by side. An abort from the driver fires the signal.
export async function serve(call) {
  const running = new Map();
  const reply = (id, outcome) => console.log(JSON.stringify({ id, ...outcome }));
  reply("ready", { result: null });
  for await (const line of createInterface({ input: process.stdin })) {
    const { id, command, abort } = JSON.parse(line);
    if (!command) {
      running.get(abort)?.abort();
      continue;
    }
    running.set(id, new AbortController());
    call(command, running.get(id).signal)
      .then(
        (result) => reply(id, { result }),
        (error) => reply(id, { error: String(error) }),
      )
      .finally(() => running.delete(id));
  }
}
