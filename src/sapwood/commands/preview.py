"""`preview`: what a config's tasks are and, for supervised data, which of their tokens are trained."""

from collections.abc import Callable, Iterator
from typing import Any

from sapwood.chat.image_parts import without_images
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import ToolSpec
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.text.envs.env import Env, SingleTurnEnv, Task
from sapwood.text.envs.supervised import turns_to_learn
from sapwood.text.groups import EnvGroupBuilder

Line = dict[str, Any]


def task_lines(builder: EnvGroupBuilder, is_supervised: bool) -> Iterator[Line]:
    side_of = _sides(builder)
    for index, task in enumerate(builder.tasks):
        system = {} if task.system is None else {"system": task.system}
        extras = dict(task.row) if is_supervised else {}
        yield {**system, "prompt": task.prompt, "answer": task.answer, **extras, **side_of(index)}


def token_lines(builder: EnvGroupBuilder, config: Config) -> Iterator[Line]:
    """A line for each turn, as the model's template writes it. An image is shown by its mark alone."""
    from sapwood.engine.model.vocabulary import load_vocabulary
    from sapwood.text.factories import new_template

    template = new_template(load_vocabulary(config.model.name, config.model.max_seq_length), config)
    side_of = _sides(builder)
    for index, task in enumerate(builder.tasks):
        try:
            turns = list(_turns(builder.env, task, template, config.env.traits.is_supervised))
        except InputError as error:
            raise InputError(f"task {index + 1}: {error}") from None
        yield from ({"task": index + 1, **turn, **side_of(index)} for turn in turns)


def _sides(builder: EnvGroupBuilder) -> Callable[[int], Line]:
    """Gives the fields that say which side of the split a task is on."""
    held_out = {*builder.held_out, *builder.repeated}
    marks = {"also_in_training": set(builder.repeated), "similar_to_training": set(builder.similar)}
    return lambda i: {"held_out": i in held_out} | {name: True for name, marked in marks.items() if i in marked}


def _turns(env: Env, task: Task, template: ChatTemplate, is_supervised: bool) -> Iterator[Line]:
    if not is_supervised:
        turn = template.turn(without_images(task.messages))
        prompt = template.prepare(env.with_constraints(turn) if isinstance(env, SingleTurnEnv) else turn).tokens
        yield {"prompt": template.decode(prompt), "prompt_tokens": len(prompt)}
        return
    tools = [ToolSpec.of(tool) for tool in task.row.get("tools", ())]
    for messages, reply in turns_to_learn(task):
        prompt, target = template.demonstration(
            without_images(messages), reply, tools, task.row.get("template_options")
        )
        pieces = [template.piece(token) for token in target]
        text = {"prompt": template.decode(prompt), "trained": template.piece(*target)}
        yield text | {"prompt_tokens": len(prompt), "trained_tokens": pieces}
