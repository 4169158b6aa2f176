// The views of whole runs. Each fills `view`, and returns what to call to bring it up to date.

const tab = (name, href, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, name);

function runHeading(id, current) {
  const tabs = [tab("Overview", link("run", { id }), current === "run"), tab("Episodes", link("episodes", { id }), current === "episodes")];
  return h("div.heading", h("h1", id), h("nav.tabs", { "aria-label": "This run" }, tabs));
}

const gifsOf = (id) => (step, number) => `api/gif?${new URLSearchParams({ id, step, number })}`;

const RESULT = ["State", "Step", "Reward", "Held out", "Gain"];

/** The cells under `RESULT`. Each figure says which steps it is of. */
function resultCells(run) {
  const cell = (value, when, tone = "") => h(`td.number${tone}`, value ? [figure(value), h("small.block", when(value))] : "–");
  return [
    h("td", stateBadge(run)),
    h("td.number", run.steps && `${run.step} of ${run.steps}`),
    cell(run.reward, ({ span }) => span),
    cell(run.latest, atStep, isOutdated(run) ? ".outdated" : ""),
    cell(run.gain, () => [gainSpan(run), run.rl_gain && h("span.block", `RL added ${run.rl_gain.text.split(" ")[0]}`)]),
  ];
}

function diagnosisCell(run) {
  const error = run.error && h("p.error", run.error.trim().split("\n").at(-1).slice(0, 200));
  const verdict = !hasBrokenDown(run) && h("small.block", run.is_judged ? "no fault found" : "too few steps to judge");
  const changed = run.breaks?.length > 0 && badge(`changed after step ${run.breaks.at(-1).after_step}`);
  return h("td.wide.prose", error, changed, run.findings.length ? run.findings.map((each) => badge(each.title, findingTone(each))) : verdict);
}

function runsView(view, _given, visit) {
  const chosen = (visit.chosen ??= new Set());
  const headings = ["Run", ...RESULT, "Diagnosis"];
  const onclick = () => (location.hash = link("compare", [...chosen].map((id) => ["id", id])));
  const [list, compare] = [h("div.card"), h("button.primary", { disabled: chosen.size < 2, onclick }, "Compare")];
  const choose = (id) => (event) => {
    chosen[event.target.checked ? "add" : "delete"](id);
    compare.disabled = chosen.size < 2;
  };
  const cells = (run) => {
    const box = { type: "checkbox", id: `choose ${run.id}`, "aria-label": `Compare ${run.id}`, checked: chosen.has(run.id) };
    const name = h("div", h("a", { id: `open ${run.id}`, href: link("run", { id: run.id }) }, run.id), h("small.block", run.env));
    return [h("td.lead", h("div.name", h("input", { ...box, onchange: choose(run.id) }), name)), ...resultCells(run), diagnosisCell(run)];
  };
  view.append(h("div.heading", h("h1", "Runs"), h("span", h("small", "Tick two or more "), compare)), list);
  const none = h("p.empty", "There is no run here yet. One appears as soon as it starts.");
  return async () => {
    const runs = await api("runs");
    patch(list, runs.length ? table(headings, runs.map((run) => row(headings, cells(run)))) : none.cloneNode(true));
  };
}

const fetchRun = (view, id) => api("run", { id, every: !!view.querySelector("details.others[open]") });

function runView(view, { id }) {
  view.append(runHeading(id, "run"));
  const show = overview(view, gifsOf(id), worstLink, (task) => link("task", { id, kind: "eval", task }));
  let fetchedFor;
  return async () => {
    const run = await fetchRun(view, id);
    const evaluations = JSON.stringify([run.latest, run.curves?.["eval/reward_mean"]]); // the mistakes change only with these
    show(run);
    if (run.curves && evaluations !== fetchedFor) show(run, await api("mistakes", { id }));
    fetchedFor = evaluations;
  };
}

function comparison(runs, incomparable) {
  const headings = ["Run", ...RESULT, "Notes"];
  const name = ({ id }, place) => h("td.lead.legend", h("a", { id: `open ${id}`, href: link("run", { id }), style: `--own: var(${seriesColour(place)})` }, id));
  const cells = (run, place) => [name(run, place), ...resultCells(run), h("td.wide.prose", run.notes.map((note) => h("small.block", withCode(note))))];
  const warning = h("div.card.finding", h("b", "These held-out scores can't be compared"), incomparable.map((text) => h("p", text)));
  return [incomparable.length > 0 && warning, h("div.card", table(headings, runs.map((run, place) => row(headings, cells(run, place)))))];
}

function compareView(view, _given, _visit, query) {
  const [results, differences] = [h("section.findings.results"), h("section")];
  let grid;
  view.append(h("div.heading", h("h1", "Compare")), results, differences);
  return async () => {
    const runs = await Promise.all(query.getAll("id").map((id) => fetchRun(view, id)));
    patch(results, comparison(runs, await api("incomparable", query)));
    if (!grid) view.append((grid = chartGrid(runs.every((run) => run.is_control), worstLink)));
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config ?? {})))];
    const differing = keys.filter((key) => key !== "output_dir" && new Set(runs.map((run) => run.config?.[key])).size > 1);
    patch(differences, h("h2", "Settings that differ"), differing.length ? settingsTable(runs, differing) : h("p", "None."));
    if (differing.length > 6 && differences.nextSibling) differences.before(grid); // a long table would push the curves out of sight
    grid.show(runs);
  };
}
