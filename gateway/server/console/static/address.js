// The view and its filters live in the URL's fragment, so that any screen can be linked to.

export function here() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function to(view, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return query ? `#${view}?${query}` : `#${view}`;
}

/** Changes some of the current view's params, and adds nothing to the history. */
export function amend(changes) {
  const { view, params } = here();
  history.replaceState(null, "", to(view || "agents", { ...params, ...changes }));
  // The browser's own event would come later, and could undo a key that was typed in between.
  dispatchEvent(new Event("hashchange"));
}
