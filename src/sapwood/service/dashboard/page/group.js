// One group's episodes side by side, for both the dashboard and the report.

const DARKEST = 5; // the negative log-prob that gets the full shade

function token([text, logprob]) {
  if (logprob == null) return text;
  const style = `--shade: ${Math.round(100 * Math.min(1, -logprob / DARKEST) ** 0.7)}%`;
  const title = `log-prob ${num(logprob)}, probability ${num(Math.exp(logprob))}`;
  return h(text ? "span.token" : "span.token.silent", { style, title, "data-logprob": logprob.toFixed(2) }, text);
}

function turn(said) {
  const notes = [said.reward ? badge(`reward ${num(said.reward, true)}`) : null, said.cut_off && badge("cut off", "warn")];
  const calls = said.calls.map((call) => h("p.call", "calls ", h("b", call.name), " ", call.arguments));
  const text = h("div.text", said.tokens ? said.tokens.map(token) : said.text);
  return h(said.tokens ? "div.turn.own" : "div.turn", h("div.role", h("span", said.role), notes), said.tokens ? h("div.from-end", text) : text, calls);
}

const flags = (episode) => [
  episode.role && badge(episode.role),
  episode.masked && badge("masked", "warn"),
  episode.failure && badge(episode.failure, "bad"),
];

const metricLine = (metrics) => Object.entries(metrics).map(([name, value]) => `${name} ${num(value)}`).join(" · ");

/** Whether the group's opening, with the expected answer, is likely to be out of sight at the episode's end. */
const isLong = (episode) => episode.turns.reduce((sum, { text }) => sum + text.length, 0) > 400;

function episodeCard(episode, group, gifSource) {
  const advantage = episode.advantage != null && h(`span.${toneOf(episode.advantage)}`, `advantage ${num(episode.advantage, true)}`);
  const metrics = metricLine({ ...episode.metrics, ...(episode.kl != null && { kl: episode.kl }) });
  return h(
    `article.card.episode.${toneOf(episode.advantage)}`,
    { "data-line": episode.line },
    h("div.scores", h("b", `reward ${num(episode.reward)}`), advantage, flags(episode)),
    episode.turns.map(turn),
    group.answer && isLong(episode) && h("p.wanted", h("small", "expected "), h("b", group.answer.length > 200 ? `…${group.answer.slice(-200)}` : group.answer)),
    episode.gif != null && gifFigure(gifSource(group.step, episode.gif), `Step ${group.step}`),
    episode.detail && h("pre", episode.detail),
    metrics && h("p.metrics", metrics),
  );
}

const opening = (group) => [
  group.opening.length > 0 && h("div.card.opening", group.opening.map(turn)),
  group.answer && h("div.card.opening.answer", turn({ role: "expected answer", text: group.answer, calls: [] })),
];

/** Best first. */
function episodeCards(group, gifSource) {
  const ranked = group.episodes.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  return h("div.episodes", ranked.map((episode) => episodeCard(episode, group, gifSource)));
}

function shadeKey() {
  const toggle = (event) => document.body.classList.toggle("numbers", event.target.checked);
  const box = h("input", { type: "checkbox", onchange: toggle, checked: document.body.classList.contains("numbers") });
  const scale = [0, -0.7, -2.3, -4.6].map((logprob) => token([`${Math.round(100 * Math.exp(logprob))}%`, logprob]));
  return h("p.key", h("span", "Chance of each token ", h("span.scale", scale)), h("label", box, " Show log-probs"));
}
