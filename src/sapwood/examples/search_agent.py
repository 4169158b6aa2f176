"""A search agent, after Search-R1 (Jin et al. 2025): the model thinks, searches, reads, and at last answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from pydantic import PositiveInt

from sapwood import Env, InputError, Policy, Task
from sapwood.config.permissions import Url
from sapwood.core.records import Message
from sapwood.examples import recipe
from sapwood.rewards.matching import token_f1
from sapwood.text.data.corpus import Corpus, Question, read_corpus
from sapwood.text.data.retrieval import Bm25, RemoteRetriever
from sapwood.text.rollout.scripted_policy import Player

SYSTEM = "Think, then search or answer."
_THOUGHT = "Think: [^\n]{1,60}\n"
ANSWER = _THOUGHT + "Answer: [^\n]{1,60}"
SEARCH_OR_ANSWER = _THOUGHT + "(Search|Answer): [^\n]{1,60}"
"""The model can't write a line of its own search results."""


def invented_corpus() -> Corpus:
    """Made-up names, so that nothing can be answered from memory. Each question takes two searches."""
    rng = Random(0)
    syllables = [consonant + vowel for consonant in "bdfklmnprstvz" for vowel in "aeiou"]
    names = iter(rng.sample([f"{a}{b}n".capitalize() for a in syllables for b in syllables], 1200))
    passages, questions = [], []
    for _ in range(400):
        person, town, river = next(names), next(names), next(names)
        passages += [f"{person} was born in {town}.", f"{town} lies on the {river} river, and {town} is small."]
        questions.append(Question(f"On which river was {person} born?", (river,), person, hops=(person, town)))
    return Corpus(passages, questions)


class SearchAgent(Env):
    def __init__(
        self,
        *,
        path: Path | None = None,
        retriever_url: Url | None = None,
        top_k: PositiveInt = 1,
        max_searches: PositiveInt = 2,
        max_passage_words: PositiveInt = 200,
        max_failure_rate: float = 0.1,
    ) -> None:
        if retriever_url and not path:
            raise InputError("a retriever needs questions of your own: give them with --data")
        self._corpus = read_corpus(path) if path else invented_corpus()
        self._retriever = RemoteRetriever(retriever_url) if retriever_url else Bm25(self._corpus.passages)
        self._top_k, self._max_searches, self._max_words = top_k, max_searches, max_passage_words
        self.max_failure_rate = max_failure_rate  # or a dead retriever would train it only on not searching

    def tasks(self) -> list[Task]:
        return [
            Task(q.text, list(q.answers), SYSTEM, {"topic": q.topic, "hops": q.hops}) for q in self._corpus.questions
        ]

    def split_key(self, task: Task) -> str:
        return task.row["topic"]

    async def episode(self, task: Task, policy: Policy, rng: Random) -> dict[str, float]:
        chat, searches = task.messages, 0
        while True:
            reply = await policy.chat(chat, regex=SEARCH_OR_ANSWER if searches < self._max_searches else ANSWER)
            action, _, text = reply.answer.partition("\n")[2].partition(": ")
            if action != "Search":  # only the model's own last line is graded
                score = token_f1(text, {"answer": task.answer})
                # An invented passage is so short that copying it whole would earn some F1.
                return score | {"reward": score["correct" if task.row["hops"] else "reward"], "searches": searches}
            found = [" ".join(p.split()[: self._max_words]) for p in await self._retriever.search(text, self._top_k)]
            chat += [
                {"role": "assistant", "content": reply.text},
                {"role": "user", "content": "\n".join(found) or "Nothing."},
            ]
            searches += 1


def expert(task: Task, rng: Random) -> Player:
    """Where a question's hops are not known, it searches once for the question's longest words."""
    words = [word.strip("?,.") for word in str(task.prompt).split()]
    queries = task.row["hops"] or [" ".join(sorted(words, key=len, reverse=True)[:4])]

    def play(chat: Sequence[Message]) -> str:
        done = len(chat) // 2 - 1
        move = f"I need more.\nSearch: {queries[done][:60]}" if done < len(queries) else ""
        return f"Think: {move}" if move else f"Think: I know it.\nAnswer: {' '.join(task.answer[0].split())[:60]}"

    return play


def novice(task: Task, rng: Random) -> Player:
    """The warm start's teacher. It shows the format, but often stops a hop short and answers with what it has."""
    hops = task.row["hops"]
    if len(hops) > 1 and rng.random() < 0.6:
        task = replace(task, answer=[hops[-1]], row={"hops": hops[:-1]})
    return expert(task, rng)


if __name__ == "__main__":
    parser = recipe.flags(__doc__, warm_steps=15, iterations=15, batch_size=4, group_size=8, lr=2e-4, beta_kl=0.0)
    parser.add_argument("--data", help="passages and questions, as JSON Lines or in SQuAD's format")
    parser.add_argument("--retriever-url", help="a retriever to ask, in place of BM25 over the passages")
    options = parser.parse_args()
    env = {"name": "sapwood.examples.search_agent:SearchAgent"}
    env |= {"path": options.data, "retriever_url": options.retriever_url}
    own = {"env": env, "sampling.max_new_tokens": 48, "eval": {"max_tasks": 80, "temperature": 1.0}}
    recipe.run("search_agent", options, own, novice)
