"""Evaluations that are written out, and not sampled."""

from sapwood.core.records import Call, Episode, Sample, Score
from sapwood.runs.metrics import summarise


def evaluation(choices, *tasks, rewards=None, prompt="Question {}?"):
    """A task is its answer and then its replies. `rewards` has one for each task, and leaves out `correct`."""

    def episode(task, answer, reply):
        chat, sample = ({"role": "user", "content": prompt.format(task)},), Sample((1,), (0.0,), (None,), reply, "stop")
        correct = float(reply == answer)
        score = Score(rewards[task]) if rewards else Score(correct, {"correct": correct})
        return Episode(
            task, score, (Call(chat, (), sample, 1.0, 0, choices=choices and tuple(choices)),), answer=answer
        )

    return [tuple(episode(task, answer, x) for x in replies) for task, (answer, *replies) in enumerate(tasks)]


def rescored(run, evaluations):
    """Replaces a run's evaluations with these, by step."""
    (run.folder / "eval/inline_eval.csv").unlink()
    for step, groups in evaluations.items():
        run.record_evaluation(step, summarise(step, groups), groups)
    return run
