"""Runs the tests of each family of models, and writes their results as the tables of docs/models.md: make models"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/models.md"
FORMATS = {
    "read back": "chat/test_families.py::test_what_is_rendered_is_read_back",
    "supervised": "chat/test_families.py::test_supervised_targets_are_the_templates_own_tokens",
    "constrained": "chat/test_families.py::test_a_constrained_call_is_valid_in_the_native_form",
    "prefill": "chat/test_families.py::test_a_prefill_is_continued",
    "`openai` client": "chat/test_conversations.py::test_the_openai_client_holds_a_chat_with_tools_and_thinking",
}
WEIGHTS = {
    "expert LoRA": "engine/test_weights.py::test_adapted_experts_match_peft_and_merge",
    "4 bits": "engine/test_weights.py::test_quantising_at_load_matches_peft_and_merges",
    "exports whole": "engine/test_weights.py::test_a_multimodal_checkpoint_keeps_its_class_tower_and_processor_files",
    "images": "engine/test_image_families.py::test_tokens_logprobs_and_gradients_equal_plain_transformers",
}


class Results:
    """A pytest plugin. `outcomes[test][family]` has the outcome of each of that family's cases."""

    def __init__(self):
        self.outcomes, self._cases = defaultdict(lambda: defaultdict(list)), {}

    def pytest_collection_modifyitems(self, items):
        for item in items:
            given = item.callspec.params
            family = given.get("name") or given["family"].removeprefix("whole_")
            self._cases[item.nodeid] = item.nodeid.removeprefix("tests/").partition("[")[0], family

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            test, family = self._cases[report.nodeid]
            self.outcomes[test][family].append(report.outcome)

    def cell(self, test, families):
        outcomes = [outcome for family in families for outcome in self.outcomes[test][family] if outcome != "skipped"]
        return "" if not outcomes else "**no**" if "failed" in outcomes else "yes"


def table(header, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def format_rows(results):
    from templates import TEMPLATES, tokenizer_for

    from sapwood.chat.template import ChatTemplate

    for family, names in TEMPLATES.items():
        dialects = [ChatTemplate(tokenizer_for(name)).dialect for name in names]
        calls = {x.calls.syntax.name if x.lists_tools or x.writes_calls else "generic" for x in dialects}
        marks = {"`{}`".format(x.thinking.open.replace("|", r"\|")) for x in dialects if x.has_thinking}
        cells = (results.cell(test, names) for test in FORMATS.values())
        yield [family, len(names), ", ".join(sorted(calls)), ", ".join(sorted(marks)), *cells]


def weight_rows(results):
    for family in sorted({family for test in WEIGHTS.values() for family in results.outcomes[test]}):
        if any(cells := [results.cell(test, [family]) for test in WEIGHTS.values()]):
            yield [f"`{family}`", *cells]


if __name__ == "__main__":
    results = Results()
    status = pytest.main(["-q", *(str(ROOT / "tests" / test) for test in (FORMATS | WEIGHTS).values())], [results])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    tables = iter(
        [
            table(["family", "templates", "tool calls", "thinking", *FORMATS], format_rows(results)),
            table(["architecture", *WEIGHTS], weight_rows(results)),
        ]
    )
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: next(tables), PAGE.read_text("utf-8")), "utf-8")
    sys.exit(status)
