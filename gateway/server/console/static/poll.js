// Keeps a view current while it is on the screen.

import { update } from "./dom.js";
import { problem } from "./widgets.js";

/** Calls `load` and then `draw`, again and again until `draw` returns false. Errors go into `alerts`. */
export function poll({ seconds, load, draw, alerts }) {
  let timer;
  let stopped = false;

  async function turn() {
    const began = performance.now();
    let pause = seconds * 1000;
    try {
      const data = await load();
      if (stopped) return;
      update(alerts);
      // The larger the fleet, the less often it is listed, so that watching takes little from the gateway's calls.
      pause = Math.min(Math.max(pause, 20 * (performance.now() - began)), 30_000);
      if (draw(data) === false) return;
    } catch (error) {
      if (stopped) return;
      const lasting = ["TASK_NOT_FOUND", "INVALID_PARAMS", "FORBIDDEN"].includes(error.reason);
      update(alerts, problem(error.message, !lasting && " The console keeps trying; what it shows may be stale."));
      if (lasting) return;
      pause = Math.max(pause, (error.retryAfter || 0) * 1000);
    }
    timer = setTimeout(whenVisible, pause);
  }

  function whenVisible() {
    if (stopped) return;
    if (document.hidden) document.addEventListener("visibilitychange", whenVisible, { once: true });
    else turn();
  }

  turn();
  return function stop() {
    stopped = true;
    clearTimeout(timer);
  };
}
