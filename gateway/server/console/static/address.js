// The view and its filters live in the URL's fragment, so that any screen can be linked to.

import { sessionId } from "./session.js";

export function here() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function to(view, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return query ? `#${view}?${query}` : `#${view}`;
}

/** Changes the address, but neither the screen nor the length of the history. */
export const rewrite = (address) => history.replaceState({ session: sessionId() }, "", address);

/** A page cannot delete history. So each entry is marked with its session, and an earlier session's is emptied. */
export function claimEntry() {
  const foreign = history.state && history.state.session !== sessionId();
  rewrite(foreign ? location.pathname : location.href);
}

/** Changes some of the current view's params, and adds nothing to the history. */
export function amend(changes) {
  const { view, params } = here();
  rewrite(to(view, { ...params, ...changes }));
  // The browser's own event would come later, and could undo a key that was typed in between.
  dispatchEvent(new Event("hashchange"));
}
