"""An agent written for openai-agents, trained as it is: it answers questions by running SQL on a SQLite table."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from random import Random
from typing import Any

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

from sapwood import Task
from sapwood.examples import recipe

CITIES, TEAMS = ("Oslo", "Lima", "Rome", "Paris", "Delhi", "Tokyo"), ("sales", "legal", "design", "support")
_rng = Random(0)
STAFF = [(_rng.choice(CITIES), _rng.choice(TEAMS), _rng.randint(20, 65), _rng.randint(30, 99)) for _ in range(300)]


def run_sql(sql: str) -> str:
    """Each query gets its own table in memory, so the model's SQL can spoil nothing."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE staff (city, team, age, salary)")
        database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?)", STAFF)
        allowed = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in allowed else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: True, 1_000_000)  # it ends a query that takes this many steps
        try:
            return "\n".join(", ".join(map(str, row)) for row in database.execute(sql).fetchmany(3))[:200]
        except sqlite3.Error as error:
            return f"error: {error}"


TOOL = function_tool(run_sql, description_override="Runs a query on staff(city, team, age, salary).")
ANALYST = Agent(name="analyst", instructions="Query the database, then answer with the number.", tools=[TOOL])


async def analyst(prompt: str, base_url: str, api_key: str) -> str:
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key), tracing_disabled=True)
    return (await Runner.run(ANALYST, prompt, max_turns=2, run_config=config)).final_output


# The first wording of each follows the SQL. The warm start shows only those, and RL has to find the others.
ASKS = {
    "COUNT(*)": ("Count the staff", "How many people are there"),
    "MAX(age)": ("Give the max age of staff", "How old is the oldest person", "What is the highest age of anyone"),
    "MIN(age)": ("Give the min age of staff", "How old is the youngest person", "What is the lowest age of anyone"),
    "MAX(salary)": ("Give the max salary of staff", "What is the top pay of anyone", "What does the best paid earn"),
    "MIN(salary)": ("Give the min salary of staff", "What is the least pay of anyone", "What does the worst paid earn"),
    "SUM(salary)": ("Give the sum of salary of staff", "What is the total pay of people"),
}
FILTERS: dict[str, tuple[tuple[Any, ...], tuple[str, ...]]] = {
    "city = '{}'": (CITIES, ("with city {}", "in {}")),
    "team = '{}'": (TEAMS, ("with team {}", "working in {}")),
    "age > {}": (tuple(range(30, 60, 5)), ("with age over {}", "older than {}")),
    "age < {}": (tuple(range(30, 60, 5)), ("with age under {}", "younger than {}")),
    "salary > {}": (tuple(range(40, 100, 10)), ("with salary over {}", "earning more than {}")),
    "salary < {}": (tuple(range(40, 100, 10)), ("with salary under {}", "earning less than {}")),
}


def questions() -> Iterator[dict[str, Any]]:
    for (select, asks), (where, (values, filters)) in product(ASKS.items(), FILTERS.items()):
        for value in values:
            sql = f"SELECT {select} FROM staff WHERE {where.format(value)}"
            for ask, which in product(asks, filters):
                is_plain = (ask, which) == (asks[0], filters[0])
                prompt = f"{ask} {which.format(value)}{'.' if ask == asks[0] else '?'}"
                yield {"prompt": prompt, "answer": run_sql(sql), "sql": sql, "is_plain": is_plain}


def demonstration(task: Task) -> dict[str, Any] | None:
    """A row of supervised data, with the system message and the tool that the agent sends."""
    call = {"name": TOOL.name, "arguments": json.dumps({"sql": task.row["sql"]})}
    chat = [
        {"role": "system", "content": ANALYST.instructions},
        *task.messages,
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": task.answer},
        {"role": "assistant", "content": task.answer},
    ]
    tool = {"name": TOOL.name, "description": TOOL.description, "parameters": TOOL.params_json_schema}
    return {"messages": chat, "tools": [{"type": "function", "function": tool}]} if task.row["is_plain"] else None


if __name__ == "__main__":
    parser = recipe.flags(__doc__, warm_steps=15, iterations=30, batch_size=8, group_size=8, lr=2e-4, beta_kl=0.0)
    env = {"name": "agent", "rows": list(questions()), "function": "sapwood.examples.sql_agent:analyst"}
    own = {"env": env, "sampling.max_new_tokens": 64, "eval.max_tasks": 200}
    recipe.run("sql_agent", parser.parse_args(), own, demonstration=demonstration)
