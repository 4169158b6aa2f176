// Curves, drawn by Chart.js.

const SERIES = 8;
const seriesColour = (place) => `--series-${place % SERIES}`;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const latestOf = (curve) => curve?.latest ?? num(curve?.segments.at(-1).y.findLast((value) => value != null));
const hasBegunRl = (run) => run.warm_start_steps > 0 && run.step > run.warm_start_steps;
const tick = (value) => (value && Math.abs(value) < 1e-3 ? num(value) : value.toLocaleString("en", { maximumSignificantDigits: 6 }));

/** A segment's line, and then the two edges of its band. One from before a break is paler. */
function datasets(segment, place) {
  const tint = colour(seriesColour(place));
  const points = (values) => segment.x.flatMap((x, index) => (segment.y[index] == null ? [] : [{ x, y: values[index], worst: segment.worst?.[index] ?? x }]));
  const [data, ink] = [points(segment.y), segment.is_earlier ? `${tint}80` : tint];
  const line = { data, place, borderColor: ink, backgroundColor: ink, borderWidth: 1.8, pointRadius: data.length < 16 ? 2.5 : 0, clip: 4 };
  const edge = { isEdge: true, borderWidth: 0, pointRadius: 0, pointHoverRadius: 0, backgroundColor: `${tint}26` };
  return segment.low ? [line, { ...edge, data: points(segment.low) }, { ...edge, data: points(segment.high), fill: "-1" }] : [line];
}

/** Draws a dashed line at each break, and a dotted one where a warm start ends. */
Chart.register({
  id: "breaks",
  afterDatasetsDraw({ ctx, chartArea, scales }, _, { marks }) {
    for (const { x, tint, dashes } of marks.filter(({ x }) => scales.x.min < x && x < scales.x.max)) {
      ctx.save();
      ctx.strokeStyle = tint;
      ctx.setLineDash(dashes);
      ctx.beginPath();
      for (const y of [chartArea.top, chartArea.bottom]) ctx.lineTo(scales.x.getPixelForValue(x), y);
      ctx.stroke();
      ctx.restore();
    }
  },
});

const least = (items, measure) => items.reduce((best, item) => (measure(item) < measure(best) ? item : best));

/** Runs seldom share their steps, so the tooltip has the nearest point of each. */
Chart.Interaction.modes.eachRun = (drawn, pointer) => {
  const lines = drawn.getSortedVisibleDatasetMetas().filter(({ index }) => !drawn.data.datasets[index].isEdge);
  const points = lines.flatMap(({ index: datasetIndex, data }) => data.map((element, index) => ({ element, datasetIndex, index })));
  const byRun = Map.groupBy(points, ({ datasetIndex }) => drawn.data.datasets[datasetIndex].place);
  return [...byRun.values()].map((own) => least(own, ({ element }) => Math.abs(element.x - pointer.x) + Math.abs(element.y - pointer.y) / 1000));
};

/** The last step is always labelled, so a label that would touch it is dropped. */
function spaceTicks({ ticks }) {
  if (ticks.length > 2 && ticks.at(-1).value - ticks.at(-2).value < (ticks[1].value - ticks[0].value) / 2) ticks.splice(-2, 1);
}

function options(span, marks, footer) {
  const ticks = { color: colour("--muted"), font: { family: "system-ui, sans-serif", size: 11 }, maxTicksLimit: 6 };
  const callbacks = { title: () => "", label: ({ parsed }) => `${num(parsed.y)} at step ${num(parsed.x)}`, footer };
  return {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    layout: { padding: { top: 6, right: 8 } },
    elements: { line: { borderJoinStyle: "round" } },
    interaction: { mode: "eachRun" },
    plugins: { legend: { display: false }, tooltip: { callbacks, footerFont: { weight: "normal" } }, breaks: { marks } },
    scales: {
      x: { type: "linear", bounds: "data", ...span, afterBuildTicks: spaceTicks, grid: { display: false }, border: { color: colour("--line") }, ticks: { ...ticks, precision: 0, maxRotation: 0 } },
      y: { grid: { color: colour("--grid"), tickLength: 4 }, border: { display: false }, ticks: { ...ticks, callback: tick } },
    },
  };
}

/** Dragging the mouse picks a span of pixels, and is then no click. A finger is left to scroll the page. */
function onPointer(canvas, picked, clicked) {
  canvas.onpointerdown = (start) => {
    canvas.onclick = (end) => Math.abs(end.offsetX - start.offsetX) <= 5 && clicked?.({ x: end.offsetX, y: end.offsetY });
    if (start.pointerType !== "mouse" || start.button) return;
    const [from, mark] = [start.offsetX, canvas.parentNode.appendChild(h("div.span"))];
    canvas.setPointerCapture(start.pointerId);
    canvas.onpointermove = ({ offsetX }) => Object.assign(mark.style, { left: `${Math.min(from, offsetX)}px`, width: `${Math.abs(offsetX - from)}px` });
    canvas.onpointerup = ({ offsetX }) => Math.abs(offsetX - from) > 5 && picked(Math.min(from, offsetX), Math.max(from, offsetX));
    canvas.onlostpointercapture = () => {
      mark.remove();
      canvas.onpointermove = canvas.onpointerup = null;
    };
  };
}

/**
 * A card. Its `show` takes `{ id, step, curve, breaks, warm_start_steps }` for each run, which may have no curve.
 * `linkTo(id, step)` gives the URL that a click on a point opens.
 */
function chart(title, unit, { absent = "Nothing yet", linkTo } = {}) {
  const [canvas, whole] = [h(linkTo ? "canvas.linked" : "canvas"), h("button.unzoom", { hidden: true, onclick: () => zoomTo() }, "Zoom out")];
  const [plot, latest, note] = [h("div.plot", { role: "img" }, canvas), h("span.latest"), h("p.absent", absent)];
  const card = h("figure.card.chart", h("figcaption", h("span", h("b", title), " ", h("small", unit)), latest), plot, whole, note);
  let runs, shown, drawn, zoom, steps;
  const zoomTo = (span) => {
    whole.hidden = !(zoom = span);
    plot.redraw();
  };
  const stepAt = (pixel) => drawn.scales.x.getValueForPixel(pixel);
  const zoomBetween = (left, right) => {
    const [min, max] = [steps.findLast((x) => x <= stepAt(left)) ?? steps[0], steps.find((x) => x >= stepAt(right)) ?? steps.at(-1)];
    if (min < max) zoomTo({ min, max }); // out to real points, so that the line stays in sight
  };
  /** A point that stands for several steps leads to the worst of them. */
  const follow = (pointer) => {
    const distance = ({ element }) => Math.hypot(element.x - pointer.x, element.y - pointer.y);
    const { datasetIndex, index } = least(Chart.Interaction.modes.eachRun(drawn, pointer), distance);
    const { data, place } = drawn.data.datasets[datasetIndex];
    location.hash = linkTo(runs[place].id, data[index].worst);
  };
  onPointer(canvas, zoomBetween, linkTo && follow);
  card.show = (given) => {
    if (shown === (shown = JSON.stringify((runs = given)))) return;
    const curves = runs.map((run) => run.curve);
    plot.hidden = !(note.hidden = curves.some(Boolean));
    patch(latest, curves.map((curve, place) => curve && h("span", { style: `color: var(${seriesColour(place)})` }, figure({ text: latestOf(curve) }))));
    plot.ariaLabel = `${title} by step. The latest: ${curves.map(latestOf).join(", ")}`;
    steps = curves.flatMap((curve) => curve?.segments.flatMap(({ x }) => x) ?? []).sort((a, b) => a - b);
    const reach = Math.max(1, ...runs.map((run) => run.step ?? 0));
    const span = { suggestedMin: steps[0] <= steps.at(-1) / 3 ? 0 : steps[0] - 1, suggestedMax: reach };
    plot.redraw = () => {
      if (plot.hidden) return;
      const marks = runs.flatMap((run, place) => {
        const mark = (x, own, dashes) => ({ x, dashes, tint: colour(runs.length > 1 ? seriesColour(place) : own) });
        return present([run.breaks.map(({ after_step }) => mark(after_step + 0.5, "--warn", [4, 3])), hasBegunRl(run) && mark(run.warm_start_steps, "--live", [1, 2])]);
      });
      const data = { datasets: runs.flatMap((run, place) => run.curve?.segments.flatMap((segment) => datasets(segment, place)) ?? []) };
      const parts = { data, options: options(zoom ?? span, marks, () => (linkTo ? "Click for the worst episodes" : "")) };
      if (drawn) Object.assign(drawn, parts).update();
      else drawn = new Chart(canvas, { type: "line", ...parts });
    };
    plot.redraw();
  };
  return card;
}

/**
 * Its `show` takes the runs. It must be in the page by then, since a plot takes the width of its card.
 * `worstLink(id, step, kind)` gives the URL of a step's worst episodes. A report has none.
 */
function chartGrid(isControl, worstLink) {
  const linkTo = (kind) => worstLink && ((id, step) => worstLink(id, step, kind));
  const usual = {
    reward: chart("Reward", "training", { absent: "No training episode has a reward yet", linkTo: linkTo("train") }),
    "eval/reward_mean": chart("Held out", "95% band", { absent: "No evaluation yet", linkTo: linkTo("eval") }),
    imitation_loss: chart("Loss", "supervised steps"),
    teacher_kl: chart("KL to the teacher", "training"),
    "eval/teacher_kl": chart("KL to the teacher", "held out"),
    kl: chart("KL", "an episode", { absent: "Measured when loop.beta_kl is set" }),
    entropy: chart("Entropy", isControl ? "a decision" : "a token"),
    [isControl ? "length" : "reply_tokens"]: chart("Length", isControl ? "steps" : "tokens"),
    grad_norm: chart("Gradient norm", "before clipping"),
    speed: chart("Speed", isControl ? "steps a second" : "tokens a second"),
    logprob_gap: chart("Log-prob gap", "sampler to trainer", { absent: "Not measured in this run" }),
  };
  const optional = ["imitation_loss", "teacher_kl", "eval/teacher_kl"];
  const [others, rest] = [new Map(), h("div.charts")];
  const more = h("details.others", h("summary", "Every other metric"), rest);
  const key = h("div.breaks");
  const grid = h("section", { "aria-label": "Curves by step" }, h("div.charts", Object.values(usual)), key, more);
  grid.show = (runs) => {
    const explained = (run, place) => {
      const line = (kind, text) => h(kind, runs.length > 1 && [h("b", { style: `color: var(${seriesColour(place)})` }, run.id), ": "], `${text}.`);
      const warm = run.warm_start_steps > 0 && line("p.break.warm", `The warm start is steps 1 to ${run.warm_start_steps}${run.steps > run.warm_start_steps ? ", and RL follows it" : ""}`);
      return [warm, (run.breaks ?? []).map(({ text }) => line("p.break", text))];
    };
    patch(key, runs.map(explained));
    const curvesOf = (name) => runs.map(({ id, step, curves, breaks = [], warm_start_steps }) => ({ id, step, curve: curves?.[name], breaks, warm_start_steps }));
    for (const name of optional) usual[name].hidden = !curvesOf(name).some((run) => run.curve);
    for (const [name, card] of Object.entries(usual)) card.show(curvesOf(name));
    more.ontoggle = () => grid.show(runs);
    for (const name of more.open ? new Set(runs.flatMap((run) => Object.keys(run.curves ?? {}))) : []) {
      if (Object.hasOwn(usual, name)) continue;
      if (!others.has(name)) others.set(name, rest.appendChild(chart(name, "")));
    }
    for (const [name, card] of more.open ? others : []) if (curvesOf(name).some((run) => run.curve)) card.show(curvesOf(name));
  };
  return grid;
}
