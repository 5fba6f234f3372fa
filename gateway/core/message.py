"""A call's input: one message, whichever door it came by."""

from collections.abc import Sequence

from gateway.core.codec import Json
from gateway.core.value import Value


class Message(Value):
    """Nothing changes a message, or what it holds, in place. A layer that wants other content makes another."""

    parts: Sequence[Json] = ()
    """A2A 1.0 parts."""
    metadata: Json | None = None
    """The request's metadata, for the agent."""
    envelope: Json | None = None
    """All else that an A2A caller sent: its params without their metadata, and in them its message without parts."""
    attached: int = 0
    """How many of the last parts were given beside the text and the payload, and so count as neither."""

    def split(self) -> tuple[str, Json, list[Json]]:
        """The text, the payload and the further parts."""
        texts: list[str] = []
        payload: Json = {}
        others: list[Json] = []
        end = len(self.parts) - self.attached
        for part in self.parts[:end]:
            if part.get("text") is not None:
                texts.append(part["text"])
            elif not payload and isinstance(part.get("data"), dict):
                payload = part["data"]
            else:
                others.append(part)
        others.extend(self.parts[end:])
        return "\n".join(texts), payload, others


def message_of(
    content: str = "", payload: Json | None = None, parts: Sequence[Json] = (), metadata: Json | None = None
) -> Message:
    """The message whose `split` gives these."""
    leading: list[Json] = [{"text": content}] if content or not (payload or parts) else []
    if payload:
        leading.append({"data": payload})
    leading.extend(parts)
    return Message(leading, metadata, None, len(parts))


def message_of_send(params: Json) -> Message:
    """From the checked params of an A2A 1.0 send."""
    envelope, message = params.copy(), params["message"].copy()
    envelope["message"] = message
    return Message(message.pop("parts"), envelope.pop("metadata", None), envelope)
