// Who is signed in to this tab. Nothing of theirs may reach whoever signs in next.

export const ENDPOINT = new URL("../", import.meta.url).href;

// Gateways behind one proxy share an origin, and so the storage, but must not be sent each other's keys.
const ITEM = `a2a-gateway session ${ENDPOINT}`;
const read = () => JSON.parse(sessionStorage.getItem(ITEM));
const write = (session) => sessionStorage.setItem(ITEM, JSON.stringify(session));
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

if (!read()) write({ id: newId() });

/** What `caller.get` answered. */
export const me = {};
export const sessionId = () => read()?.id;
export const savedKey = () => read()?.key;
export const dropKey = () => write({ ...read(), key: undefined });

/** Someone who only renews their key keeps what they were doing. Returns false if the page starts afresh. */
export function signIn(key, name) {
  const earlier = read();
  const same = (earlier?.name ?? name) === name;
  if (same) write({ ...earlier, key, name });
  else restart({ key, name });
  return same;
}

export const signOut = () => restart({});

function restart(session) {
  write({ id: newId(), ...session });
  history.replaceState(null, "", location.pathname);
  document.body.replaceChildren();
  location.reload();
}

// The back/forward cache keeps a page whole, with all that it showed, while someone else may sign in.
addEventListener("pagehide", () => document.body.replaceChildren());
addEventListener("pageshow", (event) => event.persisted && location.reload());
