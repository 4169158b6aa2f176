// One run's overview, for both the dashboard and the report.

function findingList(run) {
  if (run.error) return h("div.card.finding.bad", h("b", "It has failed"), h("pre", run.error));
  if (!run.findings.length) return run.is_judged ? h("p.healthy", "No rule finds a fault in the latest steps.") : h("p.advice", "It is too early to judge.");
  return run.findings.map((each) => h("div.card.finding", h("b", each.title), h("p", each.evidence), h("p.advice", each.advice)));
}

function facts(run) {
  const fact = (name, value, detail) => h("div", h("dt", name), h("dd", value, " ", h("small", detail)));
  const start = run.curves["eval/reward_mean"]?.y[0];
  return h(
    "dl.facts",
    fact("Step", num(run.step), `of ${num(run.steps)}`),
    fact("Reward", num(run.reward), "latest steps"),
    fact("Held out", num(run.held_out?.reward_mean), interval(run.held_out)),
    start != null && fact("Held out at first", num(start)),
  );
}

const gifFigure = (source, caption) => h("figure.gif", h("img", { src: source, alt: caption }), h("figcaption", caption));

/** The first evaluation's GIFs beside the latest's. */
function gifGallery(run, gifSource) {
  const steps = Object.keys(run.gifs);
  const own = (step) => run.gifs[step].slice(0, 2).map((number) => gifFigure(gifSource(step, number), `Step ${step}`));
  return steps.length > 0 && [h("h2", "Held-out episodes"), h("div.gifs", [...new Set([steps[0], steps.at(-1)])].map(own))];
}

function settingsTable(runs, keys) {
  const headings = ["Setting", ...(runs.length > 1 ? runs.map((run) => run.id) : ["Value"])];
  const cells = (key) => [h("td.code", key), ...runs.map((run) => h("td.code.value", run.config?.[key] ?? "–"))];
  return h("div.card", table(headings, keys.map((key) => row(headings, cells(key)))));
}

/** Appends the overview to `parent`, and returns a function that shows a newer state of the run. */
function overview(parent, gifSource) {
  const [top, gifSection, settings] = [h("div"), h("section"), h("div")];
  let grid;
  parent.append(top);
  return (run) => {
    const about = h("p.about", statusBadge(run), run.env && h("span", `${run.env} · ${run.model}`));
    patch(top, about, run.curves && facts(run), h("section.findings", { "aria-label": "Diagnosis" }, findingList(run)));
    if (!run.curves) return;
    if (!grid) top.after((grid = chartGrid(run.is_control)), h("details", h("summary", "Settings"), settings), gifSection);
    grid.show([run]);
    patch(gifSection, gifGallery(run, gifSource));
    patch(settings, settingsTable([run], Object.keys(run.config)));
  };
}
