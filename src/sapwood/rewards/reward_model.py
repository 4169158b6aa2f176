"""A reward from a `transformers` sequence-classification model."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sapwood.config.model import ModelName
from sapwood.core.completion import answer_of
from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Message
from sapwood.core.traits import Traits
from sapwood.rewards.rollout import conversation
from sapwood.system.hub import loading


@Traits(loads_model=True)
def reward_model(
    completion: str,
    row: Mapping[str, Any],
    *,
    model: ModelName,
    output: str | None = None,
    with_prompt: bool = True,
    device: str = "cpu",
) -> float | None:
    """The model's one logit or, if it has several, the log-odds of the label `output`. None if the text is too long."""
    tokenizer, classifier = _load(model, device)
    chat = [{**x, "content": _without_specials(x.get("content"), tokenizer)} for x in conversation(completion, row)]
    if with_prompt and tokenizer.chat_template:
        inputs = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)
    else:
        inputs = tokenizer(_transcript(chat) if with_prompt else _without_specials(answer_of(completion), tokenizer))
    limit = min(tokenizer.model_max_length, getattr(classifier.config, "max_position_embeddings", None) or 2**31)
    if not 0 < len(inputs["input_ids"]) <= limit:
        return None
    logits = classifier(**inputs.convert_to_tensors("pt", prepend_batch_axis=True).to(device)).logits[0].float()
    if len(logits) == 1:
        if output is not None:
            raise InputError(f"`output` would be ignored, because {model} has one logit")
        return logits.item()
    labels = {str(name): int(index) for index, name in classifier.config.id2label.items()}
    if output not in labels:
        raise InputError(f"{model} has several labels, so say which to reward as `output`. {suggest('', labels)}")
    others = [index for index in labels.values() if index != labels[output]]
    return (logits[labels[output]] - logits[others].logsumexp(0)).item()


def _without_specials(text: Any, tokenizer: Any) -> Any:
    """Breaks up the spelling of each special token, with which a policy could forge a turn for its own reward model."""
    for token in tokenizer.added_tokens_decoder.values() if isinstance(text, str) else ():
        if token.special:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text


@cache
def _load(name: str, device: str) -> tuple[Any, Any]:
    transformers = importlib.import_module("transformers")  # not at the top: a config is checked without it
    transformers.utils.logging.disable_progress_bar()
    with loading(name, "the reward model") as source:
        classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a trained classifier: it has no weights for {missing[0]}")
    classifier = classifier.float() if device == "cpu" else classifier.to(device)
    return tokenizer, classifier.requires_grad_(False)


def _transcript(chat: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in chat)
