"""An episode whose last call over HTTP got no whole reply. Its outcome reflects that, and not the model's output."""

from typing import TYPE_CHECKING

from sapwood.core.records import Failure, Score

if TYPE_CHECKING:
    from sapwood.text.rollout.episode_host import Unanswered

GAVE_UP = "it gave up waiting for the model. Lower sampling.max_new_tokens"


def failure_of(unanswered: "Unanswered") -> Score | None:
    """None if the caller hung up before any reply, as when its client times out."""
    if refusal := unanswered.refusal:
        failure: Failure = "too_long" if refusal.get("code") == "context_length_exceeded" else "error"
        return Score(None, failure=failure, detail=f"its call to the model was refused: {refusal['message']}")
    if unanswered.was_streaming:
        return Score(None, failure="error", detail="it left in mid-stream. To end a reply early, send `stop`.")
    return None
