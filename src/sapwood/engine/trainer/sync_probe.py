"""The trainer's half of verifying a sync: its log-probs of a fixed text, which a remote engine must reproduce."""

from sapwood.engine.model.weights import ProbeScores
from sapwood.engine.scoring.datum import Datum
from sapwood.engine.trainer.training_client import TrainingClient

# Prose that no model knows by heart: the log-prob of a nearly certain token hardly depends on the weights.
_TEXT = (
    "The ferry left before dawn, carrying twelve crates of pears and a borrowed piano. Marta counted 347 tickets, then "
    "wrote to her uncle about rust, taxes and the price of rope. Nobody expected snow. When the engine stalled near "
    "the lighthouse, a dentist suggested dividing the fuel by seven, while two students argued over whether sorted "
    "lists make searching faster. By noon the cook had traded his radio for lemons, and the captain, who disliked "
    "maps, was teaching everyone a card game."
)
_PROBE_TOKENS = 96


def score_probe(client: TrainingClient) -> ProbeScores:
    model = client.model
    tokens = model.tokenizer.encode(_TEXT)[: min(_PROBE_TOKENS, model.context)]
    (logprobs,) = client.forward([Datum(tokens[:-1], tokens[1:])]).logprobs
    return ProbeScores(tuple(tokens), tuple(logprobs.tolist()), model.dtype.itemsize < 4, bool(model.quantization))
