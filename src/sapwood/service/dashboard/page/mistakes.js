// What a run gets wrong on its held-out tasks, for both the dashboard and the report.

const [SMALL_MATRIX, ROOMY_MATRIX, LARGEST_MATRIX] = [4, 20, 100]; // in classes

const changeCell = (ends) => h("td.number", ends.length > 1 && h("span.was", `${ends[0]} → `), ends.at(-1));

function classTable({ rows }) {
  const headings = ["Class", "Tasks", "Recall", "Precision", "Most mistaken for"];
  const wrong = (mistake) => h("td.wide.prose", mistake && [mistake[0], " ", h("small", `(${mistake[1]})`)]);
  const cells = (each) => [h("td.lead.prose", each.name), h("td.number", each.tasks), changeCell(each.recall), changeCell(each.precision), wrong(each.mistaken_for)];
  return h("div.card.scroll.classes", table(headings, rows.map((each) => row(headings, cells(each)))));
}

/** A cell's shade is its share of its row, so that a rare class shows as clearly as a common one. */
function matrix(names, { cells, step }) {
  const [shown, byAnswer] = [names.slice(0, LARGEST_MATRIX), Map.groupBy(cells, ([answer]) => answer)];
  const line = (name, answer) => {
    const counts = new Map(byAnswer.get(answer).map(([, reply, count]) => [reply, count]));
    const total = [...counts.values()].reduce((sum, count) => sum + count);
    const cell = (other, reply) => {
      const count = counts.get(reply);
      const more = count && { style: `--shade: ${Math.round(12 + (48 * count) / total)}%`, title: `${name} → ${other}: ${count} of ${total}` };
      return h(answer === reply ? "div.good" : "div", { role: "cell", ...more }, count);
    };
    return h("div", { role: "row" }, h("div", { role: "rowheader", title: name }, name), shown.map(cell));
  };
  const top = h("div", { role: "row" }, h("div.corner", "answer ↓ reply →"), shown.map((name) => h("div", { role: "columnheader", title: name }, name)));
  const size = shown.length > ROOMY_MATRIX ? "dense" : shown.length > SMALL_MATRIX ? "roomy" : "small";
  const longest = Math.min(size === "dense" ? 40 : 50, Math.max(18, ...shown.map((name) => name.length + 2)));
  const style = `--names: ${longest}ch; --digits: ${cells.reduce((most, [, , count]) => Math.max(most, `${count}`.length), 1)}ch`;
  const about = { role: "table", "aria-label": `Confusion matrix at step ${step}`, style };
  return h(`div.card.matrix.${size}`, about, top, shown.map((name, answer) => byAnswer.has(answer) && line(name, answer)));
}

function classSection(classes) {
  const { names, matrices, left_out } = classes;
  const [drawn, buttons] = [h("div"), h("nav.ways", { "aria-label": "Which evaluation" })];
  const choose = (chosen) => {
    patch(buttons, matrices.map((each) => h("button", { id: `matrix ${each.step}`, "aria-pressed": `${each === chosen}`, onclick: () => choose(each) }, `Step ${each.step}`)));
    drawn.replaceChildren(matrix(names, chosen));
  };
  choose(matrices.at(-1));
  const steps = matrices.map(({ step }) => `step ${step}`).join(" → ");
  return [
    h("h2", "Results by class"),
    h("p", `Held out, at ${steps}. The lowest recall is first.`, left_out > 0 && ` Tasks whose answer is none of the choices are left out: ${left_out}.`),
    classTable(classes),
    h("div.heading", h("h2", "Confusion matrix"), matrices.length > 1 && buttons),
    names.length > LARGEST_MATRIX && h("p", `The ${LARGEST_MATRIX} worst of ${names.length} classes.`),
    drawn,
  ];
}

function instructionSection({ measure, steps, rows }) {
  const headings = ["Instruction", "Episodes", measure === "success" ? "Success" : "Reward"];
  const cells = (each) => [h("td.lead.prose", each.instruction), h("td.number", each.episodes), changeCell(each.figures)];
  return [
    h("h2", "Results by instruction"),
    h("p", `Held out, at ${steps.map((step) => `step ${step}`).join(" → ")}. The lowest ${measure} is first.`),
    h("div.card.scroll.instructions", table(headings, rows.map((each) => row(headings, cells(each))))),
  ];
}

/** A column that no task has anything for is left out. */
function unsolvedSection({ headline, step, total, tasks }, taskLink) {
  const number = ({ task }) => h("td.number", taskLink ? h("a", { href: taskLink(task), title: "This task across steps" }, task) : task);
  const texts = [["prompt", "Prompt", ""], ["answer", "Expected", ".expected"], ["reply", `Reply at step ${step}`, ""]].filter(([key]) => tasks.some((each) => each[key]));
  const headings = ["Task", ...texts.map(([, heading]) => heading)];
  const cells = (each) => [number(each), ...texts.map(([key, , tone]) => h(`td.wide.prose${tone}`, each[key]))];
  return [
    h("h2", "Tasks that never succeed"),
    h("p", headline, tasks.length < total && ` These are the first ${tasks.length}.`),
    h("div.card.scroll.unsolved", table(headings, tasks.map((each) => row(headings, cells(each))))),
  ];
}

/** `taskLink(task)` gives the URL of a held-out task's history. A report has none. */
function mistakesView(taskLink) {
  const section = h("section.mistakes");
  section.show = ({ classes, instructions, unsolved }) =>
    section.replaceChildren(...present([classes && classSection(classes), instructions && instructionSection(instructions), unsolved && unsolvedSection(unsolved, taskLink)]));
  return section;
}
