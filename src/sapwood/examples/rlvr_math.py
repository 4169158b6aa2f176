"""Verifiable rewards: the model answers a word problem with a Python function, and unit tests decide."""

from itertools import product

from sapwood import RewardChoice, SingleTurnEnv, Task
from sapwood.examples import recipe

PROBLEMS = {
    "{name} has a {things} and gets b more. How many now?": "a + b",
    "{name} finds a {things} today and b tomorrow. How many in all?": "a + b",
    "{name} has a {things} and loses b. How many are left?": "a - b",
    "{name} needs b {things} and has a. How many are missing?": "b - a",
    "{name} has a boxes with b {things} in each. How many in all?": "a * b",
    "{name} makes a {things} a day for b days. How many in all?": "a * b",
    "{name} shares a {things} among b friends. How many each?": "a / b",
    "{name} packs b {things} into a equal bags. How many in a bag?": "b / a",
}
NAMES = ("Ann", "Omar", "Mei", "Tom", "Ravi")
THINGS = ("apples", "coins", "cards", "pens", "shells", "stamps", "beads", "cookies")
CASES = ((12, 3), (4, 20), (7, 7))
ONE_OPERATION = r"def solve\(a, b\):\n    return [ab] [-+*/] [ab]"


class WordProblems(SingleTurnEnv):
    def __init__(self, *, free: bool = False) -> None:
        super().__init__(RewardChoice(name="unit_tests"), holdout=0.25, regex=None if free else ONE_OPERATION)

    def tasks(self) -> list[Task]:
        tasks = []
        for (problem, formula), name, things in product(PROBLEMS.items(), NAMES, THINGS):
            tests = [f"a, b = {case}; assert solve(a, b) == {formula}" for case in CASES]
            row = {"tests": tests, "formula": formula, "things": things}
            system = "Answer with a Python function, solve(a, b)."
            tasks.append(Task(problem.format(name=name, things=things), system=system, row=row))
        return tasks

    def split_key(self, task: Task) -> str:
        """Held-out problems are about things that training never mentions."""
        return task.row["things"]


if __name__ == "__main__":
    parser = recipe.flags(__doc__, iterations=20, batch_size=8, group_size=8, lr=3e-4, beta_kl=0.0)
    parser.add_argument("--free", action="store_true", help="let the model write any code, not just one operation")
    options = parser.parse_args()
    env = {"name": "sapwood.examples.rlvr_math:WordProblems", "free": options.free}
    recipe.run("rlvr_math", options, {"env": env, "sampling.max_new_tokens": 128 if options.free else 48})
