// One run's overview, for both the dashboard and the report.

const hasBrokenDown = (run) => TONES[run.state] === "bad" || !!run.error;

/** How the run ended, if not as planned, and then the account's notes and findings. */
function findingList(run) {
  const tone = hasBrokenDown(run) ? "bad" : run.state === "stopped" && "warn";
  const verdict = run.is_judged ? h("p.healthy", "No rule finds a fault in the latest steps.") : h("p.advice", "There are too few steps to judge.");
  return [
    tone && h(`div.card.finding.ending.${tone}`, h("b", run.headline ?? run.state), run.error && h("div.from-end", h("pre", run.error))),
    run.notes.map((note) => h("p.note", withCode(note))),
    run.findings.map((each) => h(`div.card.finding.${findingTone(each)}`, h("b", each.title), h("p", each.evidence), h("p.advice", each.advice))),
    !run.findings.length && !hasBrokenDown(run) && verdict,
  ];
}

const atStep = (score) => `at step ${score.step}${score.offline ? ", by sapwood eval" : ""}`;
const gainSpan = (run) => `steps ${run.first.step} to ${run.latest.step}`;
/** Whether a run that has ended trained on after its latest score, which is then not its result. */
const isOutdated = (run) => run.state !== "running" && run.latest?.step < run.step;

function facts(run) {
  const fact = (name, when, value, tone = "") => h(`div${tone}`, { "data-fact": name }, h("dt", h("span", name), " ", h("small", when)), h("dd", value));
  return h(
    "dl.facts",
    fact("Step", "", [run.step, " ", h("small", `of ${run.steps}`)]),
    run.reward && fact("Reward", run.reward.span, run.reward.text),
    run.first && fact("First held out", atStep(run.first), figure(run.first)),
    run.latest && fact("Held out", atStep(run.latest), figure(run.latest), isOutdated(run) ? ".outdated" : ""),
    run.gain && fact("Gain", `paired, ${gainSpan(run)}`, figure(run.gain)),
    run.warm_start && fact("Warm start alone", atStep(run.warm_start), figure(run.warm_start)),
    run.rl_gain && fact("Gain from RL", `paired, steps ${run.warm_start.step} to ${run.latest.step}`, figure(run.rl_gain)),
  );
}

function worstLinks({ id, last_played: { train, eval: heldOut } }, worstLink) {
  const way = (step, kind, text) => step != null && h("a.button", { id: `worst ${kind}`, href: worstLink(id, step, kind) }, `${text} of step ${step}`);
  return h("nav.ways.worst", { "aria-label": "Worst episodes" }, way(train, "train", "Worst episodes"), way(heldOut, "eval", "Worst held out"));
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

/** Appends the overview to `parent`, and returns a function that shows a newer state of the run, and any newer mistakes. */
function overview(parent, gifSource, worstLink, taskLink) {
  const [top, gifSection, settings, wrong] = [h("div"), h("section"), h("div"), mistakesView(taskLink)];
  let grid;
  parent.append(top);
  return (run, mistakes) => {
    const about = h("p.about", stateBadge(run), run.env && h("span", `${run.env} · ${run.model}`));
    const findings = h("section.findings", { "aria-label": "Diagnosis" }, findingList(run));
    patch(top, h("div.heading.under", about, run.curves && worstLink && worstLinks(run, worstLink)), run.curves && facts(run), findings);
    if (!run.curves) return;
    if (!grid) top.after((grid = chartGrid(run.is_control, worstLink)), h("details", h("summary", "Settings"), settings), wrong, gifSection);
    if (mistakes) wrong.show(mistakes);
    grid.show([run]);
    patch(gifSection, gifGallery(run, gifSource));
    patch(settings, settingsTable([run], Object.keys(run.config)));
  };
}
