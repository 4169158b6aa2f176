"""What a task's row gives to learn from: its answer as a warm start's reply, and a teacher's hint."""

from collections.abc import Iterable

from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.config.schema import Config
from sapwood.core.errors import InputError, PromptTooLongError
from sapwood.core.records import NOT_SAMPLED, Call, Episode, Sample, Score
from sapwood.core.values import as_text
from sapwood.rewards.matching import answers_in, as_number, comparable
from sapwood.text.data.row import Row, Template
from sapwood.text.envs.env import Env, SingleTurnEnv, Task
from sapwood.text.groups import EnvGroup, EnvGroupBuilder

MAX_CHECKED = 20_000
"""How many tasks' answers and hints are checked beforehand. Each of the rest is checked at its step."""
_OTHER_SOURCES = "With only a reward, set warm_start.source to samples or teacher."


class Answers:
    """The reply that each task's answer stands for. It needs no model, so a bad row is found before one loads."""

    def __init__(self, env: Env, reply: str | None) -> None:
        if not isinstance(env, SingleTurnEnv) or type(env).episode is not SingleTurnEnv.episode:
            raise InputError(
                f"warm_start.source is answers, and {type(env).__name__} runs its own episodes, so an answer need not "
                f"be its reply. {_OTHER_SOURCES}"
            )
        self._env, self._template = env, None if reply is None else Template(reply, "warm_start.reply")
        self._choices = env.with_constraints(Turn(())).choices or ()

    def reply(self, task: Task) -> str:
        """Of several right answers, the first. With choices, the one that it matches."""
        try:
            if task.messages[-1]["role"] == "assistant":
                raise InputError(f"the prompt ends with the start of the reply. {_OTHER_SOURCES}")
            answers = [self._template.text(columns_of(task))] if self._template else answers_in(task.answer)
            if not (texts := [as_text(answer) for answer in answers if comparable(answer)]):
                raise InputError(f"there is no answer to imitate. Set env.answer or warm_start.reply. {_OTHER_SOURCES}")
            return self._choice(texts) if self._choices else texts[0]
        except InputError as error:
            raise InputError(f"warm_start, on the task {task.messages[-1]['content']!r:.80}: {error}") from None

    def _choice(self, texts: list[str]) -> str:
        for key in (str, comparable, as_number):
            for text in texts:
                if found := next((x for x in self._choices if key(x) == key(text) is not None), None):
                    return found
        raise InputError(f"the answer {texts[0]!r:.80} is not one of env.choices. Give the choice as warm_start.reply.")

    def episode(self, group: EnvGroup, template: ChatTemplate, context: int) -> Episode:
        task, text = group.task, self.reply(group.task)
        try:
            prompt, tokens = template.answered(self._env.with_constraints(template.turn(task.messages)), text)
            if (length := len(prompt) + len(tokens)) > context:
                raise PromptTooLongError(f"prompt and answer have {length} tokens, and the context holds {context}")
        except PromptTooLongError as error:
            return Episode(group.index, Score(None, failure="too_long", detail=str(error)), answer=task.answer)
        sample = Sample(tuple(tokens), (0.0,) * len(tokens), (None,) * len(tokens), text, "stop")
        call = Call(tuple(task.messages), tuple(prompt), sample, 1.0, NOT_SAMPLED)
        return Episode(group.index, Score(1.0), (call,), is_reported=False, answer=task.answer)


def columns_of(task: Task) -> Row:
    """What a template may name."""
    return Row({"answer": task.answer, **task.row})


def answers_of(config: Config, env: Env) -> Answers | None:
    warm = config.warm_start
    return Answers(env, warm.reply) if warm and warm.source == "answers" else None


def hint_of(config: Config) -> Template | None:
    return Template(config.teacher.hint, "teacher.hint") if config.teacher and config.teacher.hint else None


def check_templates(config: Config, builder: EnvGroupBuilder) -> None:
    """Finds a task that has no answer to imitate, or a hint's missing column, before the model loads."""
    if hint := hint_of(config):
        scored = builder.held_out[: config.eval.max_tasks] if config.teacher_coef and config.eval.every_steps else []
        _check_hint(hint, (builder.tasks[i] for i in [*builder.training[:MAX_CHECKED], *scored]))
    warm_start_replies(config, builder)


def warm_start_replies(config: Config, builder: EnvGroupBuilder) -> list[str]:
    """The first answers that a warm start will imitate."""
    if not (config.warm_start and (answers := answers_of(config, builder.env))):
        return []
    drawn = builder.for_warm_start(min(config.warm_start.steps * config.warm_start.batch_size, MAX_CHECKED), 1)
    return [answers.reply(group.task) for group in drawn.training_groups(1)]


def _check_hint(hint: Template, tasks: Iterable[Task]) -> None:
    has_answers = False
    for task in tasks:
        has_answers |= columns_of(task)["answer"] is not None
        try:
            hint.text(columns_of(task))
        except InputError as error:
            raise InputError(f"on the task {task.messages[-1]['content']!r:.80}: {error}") from None
    if "answer" in hint.fields and not has_answers:
        raise InputError("teacher.hint needs {answer}, and these tasks have no answer that the trainer can read")
