"""`TextSetup`: a config's tasks and language model, and the collector and learner that go with them."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import AsyncExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sapwood.config.saving import saved_form
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.protocols import Collector
from sapwood.core.records import WHOLE, Group, Share
from sapwood.rewards.bounds import bounds_of
from sapwood.text.collector import WeightsCollector
from sapwood.text.demonstrations import check_templates
from sapwood.text.envs.env import SingleTurnEnv
from sapwood.text.groups import EnvGroupBuilder
from sapwood.text.split import chat_hash

if TYPE_CHECKING:
    from sapwood.engine.model.base_model import Model
    from sapwood.text.learner import TextLearner


class TextSetup:
    """The `Setup` for a language model. Its collector rolls out this rank's `share` of each batch."""

    def __init__(self, config: Config, share: Share = WHOLE) -> None:
        self._config, self._share = config, share
        self.builder = EnvGroupBuilder.from_config(config)
        check_templates(config, self.builder)
        self._exits = AsyncExitStack()
        self.env = self.builder.env
        self.held_out_tasks = len(self.builder.held_out)
        self.reward_bounds = bounds_of(self.env.reward_choice) if isinstance(self.env, SingleTurnEnv) else None

    def fingerprint(self) -> str:
        return self.builder.fingerprint()

    def held_out_fingerprint(self) -> str:
        scored = self.builder.held_out[: self._config.eval.max_tasks]
        answers = [(int(self.builder.split_hashes[i]), self.builder.tasks[i].answer) for i in scored]
        app = self._config.env.traits.key_variable and saved_form(self._config)["env"].get("url")  # it has the tasks
        text = json.dumps([answers, app], default=lambda value: type(value).__name__)
        return hashlib.sha256(text.encode()).hexdigest()

    def task_hashes(self, groups: Sequence[Group]) -> list[int]:
        return [found for index in {group[0].task for group in groups} for found in self._hashes(index)]

    def _hashes(self, index: int) -> tuple[int, int]:
        """Of a task's split key, and of its chat without the system message, which another run may word otherwise."""
        chat = [message for message in self.builder.tasks[index].messages if message["role"] != "system"]
        return int(self.builder.split_hashes[index]), chat_hash(chat)

    def leave_out(self, trained: Set[int]) -> int:
        held_out = list(map(self._hashes, sorted(self.builder.held_out)))
        sharers = Counter(chat for _, chat in set(held_out))  # a chat that many tasks open with identifies none
        leaked = [key for key, chat in held_out if key in trained or (chat in trained and sharers[chat] == 1)]
        if len(leaked) < len(held_out):
            self.held_out_tasks -= self.builder.leave_out_of_evaluation(leaked)
        return len(leaked)

    def notes_on_test_file(self) -> list[str]:
        return self.builder.notes_on_test_file(self._config.eval.max_tasks)

    @cached_property
    def _model(self) -> Model:
        from sapwood.text import factories

        model = factories.load_model(self._config.model)
        model.log_backend()
        return model

    @property
    def bf16_would_pay(self) -> bool:
        return self._model.backend.bf16_would_pay

    async def open(self) -> Collector[Any]:
        config, share = self._config, self._share
        if config.engine and len(config.engine.url) != share.count:
            raise InputError(f"engine.url needs a server for each rollout process, and there are {share.count}")
        await self.env.start(config.scoring)
        self._exits.push_async_callback(self.env.close)

        from sapwood.text import factories  # torch is first imported here, after the quick checks
        from sapwood.text.teacher import require_same_tokenizer

        if config.teacher_model:
            require_same_tokenizer(config.teacher_model, config.model)
        if not config.engine:
            teacher = factories.new_teacher(self._model, config, self._model)
            collector = factories.new_collector(self._model, config, self.builder, share, teacher)
            return WeightsCollector(collector, partial(factories.serving, self._model)) if config.cluster else collector

        from sapwood.engine.model.vocabulary import load_vocabulary
        from sapwood.engine.remote.remote_engine import RemoteEngine

        assert config.output_dir is not None
        vocabulary = load_vocabulary(config.model.name, config.model.max_seq_length)
        folder = (config.engine.weights_dir or config.output_dir) / f".engine-{share.index}"
        engine = RemoteEngine(config.engine, config.engine.url[share.index], vocabulary, folder)
        self._exits.push_async_callback(engine.close)
        await engine.start()
        trainers_base = self._model if config.shares_base_with_teacher and not config.cluster else None
        teacher = factories.new_teacher(vocabulary, config, trainers_base)
        collector = factories.new_collector(vocabulary, config, self.builder, share, teacher)
        return WeightsCollector(collector, engine.serving)

    def new_learner(self) -> TextLearner:
        from sapwood.text import factories

        learner = factories.new_learner(self._model, self._config)
        if self._config.engine:
            self._exits.callback(learner.offload)
        return learner

    async def best_constant_reward(self) -> float | None:
        groups = self.builder.evaluation_groups(self._config.eval.max_tasks, 1)
        return await self.env.best_constant_reward([group.task for group in groups])

    async def close(self) -> None:
        await self._exits.aclose()
