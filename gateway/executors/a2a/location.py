"""Where an agent's card may be, and where its calls go."""

from yarl import URL

_WELL_KNOWN = ("/.well-known/agent-card.json", "/.well-known/agent.json")


def card_locations(url: URL) -> list[URL]:
    if url.path.rstrip("/").endswith(".json"):
        return [url.with_path(url.raw_path.rstrip("/"), encoded=True, keep_query=True)]
    paths = dict.fromkeys(folder + name for folder in (url.raw_path.rstrip("/"), "") for name in _WELL_KNOWN)
    return [url.with_path(path, encoded=True, keep_query=True) for path in paths]


def folder_of(card_url: URL) -> str:
    """The path of the agent that a card at this address describes, without a final slash."""
    folder, found, _ = card_url.raw_path.partition("/.well-known/")
    return folder if found else ""


def endpoint_of(card_url: URL, advertised: str | None) -> URL:
    """Only a path is taken from the card: its host is often wrong, and is never one to send credentials to."""
    folder = folder_of(card_url)
    try:
        told = URL(advertised or "")
        elsewhere = told.absolute and (told.host, told.port) != (card_url.host, card_url.port)
    except ValueError:
        told, elsewhere = URL(), False
    path = "/" + told.raw_path.removeprefix("/")
    # An agent behind a proxy, or mounted in a larger application, does not know the prefix that it is served under.
    if not f"{path}/".startswith(f"{folder}/") and (elsewhere or path == "/"):
        path = folder + path
    return card_url.with_path(path, encoded=True).with_query({**told.query, **card_url.query})
