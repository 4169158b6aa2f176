"""Twenty questions: the model asks about a secret animal until it can name it. Each question costs a little."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from random import Random
from typing import Literal, get_args

from sapwood import Env, Policy, Task
from sapwood.core.records import Message
from sapwood.examples import recipe
from sapwood.text.rollout.scripted_policy import Player

FACTS = {
    "Can it fly?": {"bee", "eagle", "duck", "swan"},
    "Does it swim?": {"frog", "whale", "duck", "swan"},
    "Is it big?": {"horse", "whale", "eagle", "swan"},
}
"""The oracle's knowledge: the animals for which each answer is yes."""
REPLIES = {
    "Can it fly?": ("Yes, wings.", "No, wingless."),
    "Does it swim?": ("Yes, water.", "No, land."),
    "Is it big?": ("Yes, large.", "No, tiny."),
}
"""From a bare yes or no, a small model can't tell which question was answered."""
ANIMALS = sorted(set.union({"mouse"}, *FACTS.values()))
QUESTION_COST = 0.05
Mode = Literal["game", "transcript", "self-play"]
WARM_STEPS = {"game": 100, "transcript": 50, "self-play": 120}
"""Until the model can use an answer, a question only costs it, and RL teaches it to ask less."""


def oracle(question: str, animal: str) -> str:
    return REPLIES[question][animal not in FACTS[question]]


def described(animal: str) -> str:
    """The animal with its facts, for the prompt of a role that answers. A small model is slow to memorise them."""
    return f"the {animal} ({', '.join(oracle(question, animal).split()[1][:-1] for question in FACTS)})"


def guess(animal: str) -> str:
    return f"It is the {animal}."


def still_possible(animals: Sequence[str], answers: Mapping[str, str]) -> list[str]:
    return [animal for animal in animals if all(oracle(asked, animal) == said for asked, said in answers.items())]


def result(won: bool, questions: int) -> dict[str, float]:
    """Only a win pays for its questions. If a loss did too, a poor player would learn never to ask."""
    return {"reward": won * (1 - QUESTION_COST * questions), "success": won, "questions": questions}


class TwentyQuestions(Env):
    def __init__(self, *, mode: Mode = "game") -> None:
        self._mode = mode

    def tasks(self) -> list[Task]:
        tasks = []
        for number, four in enumerate(combinations(ANIMALS, 4)):
            animals = Random(number).sample(four, 4)
            for secret in animals:
                told = f" It is {described(secret)}. Write out the game." if self._mode == "transcript" else ""
                prompt, row = f"It is one of: {', '.join(animals)}.{told}", {"animals": animals}
                tasks.append(Task(prompt, secret, "Ask questions, then name the animal.", row))
        return tasks

    def split_key(self, task: Task) -> str:
        """A held-out game has a set of animals that training never had."""
        return str(task.row["animals"])

    async def episode(self, task: Task, policy: Policy, rng: Random) -> dict[str, float]:
        if self._mode == "transcript":
            return await self._write_transcript(task, policy)
        chat, guesses, truths = task.messages, [guess(animal) for animal in task.row["animals"]], dict[str, bool]()
        while True:
            move = (await policy.chat(chat, choices=[*(q for q in FACTS if q not in truths), *guesses])).answer
            if move in guesses:
                break
            answer = truth = oracle(move, task.answer)
            if self._mode == "self-play":
                system = {"role": "system", "content": f"Answer for {described(task.answer)}."}
                question = [system, {"role": "user", "content": move}]
                answer = (await policy.role("answerer").chat(question, choices=REPLIES[move])).answer
            truths[move] = answer == truth
            chat += [{"role": "assistant", "content": move}, {"role": "user", "content": answer}]
        if self._mode == "self-play" and truths:
            policy.role("answerer").reward(sum(truths.values()) / len(truths))
        # A game with a false answer can't be won, or the two roles could agree on a code.
        return result(move == guess(task.answer) and all(truths.values()), len(truths))

    async def _write_transcript(self, task: Task, policy: Policy) -> dict[str, float]:
        """The model knows the secret, so it wins only with true answers that rule out every other animal."""
        lines = (f"{question} {reply}" for question in FACTS for reply in REPLIES[question])
        line = "|".join(lines).replace("?", "[?]").replace(".", "[.]")
        ending = f"It is the ({'|'.join(task.row['animals'])})[.]"
        text = (await policy.chat(task.messages, regex=f"(({line})\n){{0,{len(FACTS)}}}{ending}")).answer
        answers = re.findall(r"(.*\?) (.*)", text)
        is_true = all(oracle(question, task.answer) == answer for question, answer in answers)
        is_proved = is_true and still_possible(task.row["animals"], dict(answers)) == [task.answer]
        return result(is_proved and text.endswith(guess(task.answer)), len(answers)) | {"truthful": is_true}


def scripted(task: Task, rng: Random, patience: int = len(FACTS)) -> Player:
    """A scripted player for every role. It asks up to `patience` questions, each splitting the animals most evenly."""

    def next_move(answers: Mapping[str, str]) -> str:
        left = still_possible(task.row["animals"], answers)
        if len(left) == 1 or len(answers) == patience:
            return guess(rng.choice(left))
        return min(FACTS, key=lambda question: abs(len(FACTS[question] & {*left}) - len(left) / 2))

    def play(chat: Sequence[Message]) -> str:
        texts = [message["content"] for message in chat]
        if texts[-1] in FACTS:
            return oracle(texts[-1], task.answer)
        answers = dict(zip(texts[2::2], texts[3::2], strict=True))
        if not texts[1].endswith("game."):
            return next_move(answers)
        while (move := next_move(answers)) in FACTS:
            answers[move] = oracle(move, task.answer)
        return "".join(f"{question} {answer}\n" for question, answer in answers.items()) + move

    return play


def novice(task: Task, rng: Random) -> Player:
    """The warm start's teacher, which often guesses too soon."""
    return scripted(task, rng, patience=rng.choice([1, 1, 2, 3]))


if __name__ == "__main__":
    parser = recipe.flags(__doc__, WARM_STEPS["game"], iterations=20, batch_size=12, group_size=6, lr=2e-4, beta_kl=0.0)
    parser.add_argument("--mode", choices=get_args(Mode), default="game", help="who answers the questions")
    parser.set_defaults(warm_steps=WARM_STEPS[parser.parse_args().mode])
    options = parser.parse_args()
    env = {"name": "sapwood.examples.twenty_questions:TwentyQuestions", "mode": options.mode}
    recipe.run("twenty_questions", options, {"env": env, "eval": {"temperature": 1.0, "samples": 2}}, novice)
