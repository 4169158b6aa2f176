// The rollout browser: a filtered and sorted list, one task across steps, and one group.

const KINDS = { train: "Training", eval: "Held out" };
const ONLY = { "": "All", above: "Advantage above 0", below: "Advantage below 0", cut_off: "Cut off", failed: "Failed", masked: "Masked" };
const SORTS = { newest: "Newest", worst: "Failures, then lowest", lowest: "Lowest reward", highest: "Highest reward", longest: "Longest" };
const worstLink = (id, step, kind = "train") => link("episodes", { id, kind, step, sort: "worst" });

/** A simulator's training task is only a place in its batch. */
const recurs = (kind, hasText) => kind === "eval" || hasText;

function filterForm(given) {
  const field = (label, control, kind = "label") => h(kind, h("span", label), control);
  const input = (name, more) => h("input", { name, id: `filter-${name}`, value: given[name], type: "number", ...more });
  const option = (name) => ([value, text]) => h("option", { value, selected: given[name] === value }, text);
  const onchange = (event) => event.target.form.requestSubmit();
  const select = (name, options) => h("select", { name, id: `filter-${name}`, onchange }, Object.entries(options).map(option(name)));
  const onsubmit = (event) => {
    event.preventDefault();
    const wanted = link("episodes", [["id", given.id], ...new FormData(event.target)].filter(([, value]) => value));
    if (wanted === location.hash) open();
    else location.hash = wanted;
  };
  return h(
    "form.filters",
    { onsubmit, role: "search" },
    field("Search", input("q", { type: "search", placeholder: "Prompts, replies and errors" }), "label.grow"),
    field("Episodes", select("kind", KINDS)),
    field("Only", select("only", ONLY)),
    field("Sort", select("sort", SORTS)),
    field("Step", input("step", { min: 0 })),
    field("Task", input("task", { min: 0 })),
    field("Reward from", input("min", { step: "any" })),
    field("to", input("max", { step: "any" })),
    h("button.primary", "Filter"),
  );
}

const matchLine = ({ where, before, text, after }) => h("p.match", h("small", `In the ${where}: `), before, h("mark", text), after);

/** A column that no episode of the page has anything for is left out. */
function episodeTable({ id, kind = "train", q }, episodes) {
  const speaks = episodes.some((episode) => episode.prompt || episode.reply);
  const taskLink = ({ step, line, task }) => h("a", { id: `task ${step} ${line}`, href: link("task", { id, kind, task }), title: "This task across steps" }, task);
  const outcome = (episode) => {
    const { step, group, line } = episode;
    const href = link("group", { id, kind, step, group, line, ...(q && { q }) });
    const text = episode.reply || (!speaks && metricLine(episode.metrics)) || "(empty)";
    return [
      h("a.reply", { id: `episode ${step} ${line}`, href, title: "Its group" }, text),
      h("div", flags(episode), episode.cut_off && badge("cut off", "warn")),
      episode.error && h("p.error", episode.error),
      episode.match && matchLine(episode.match),
    ];
  };
  const columns = present([
    { name: "Step", cell: (episode) => h("td.number", num(episode.step)) },
    { name: "Task", cell: (episode) => h("td.number", recurs(kind, speaks) ? taskLink(episode) : episode.task) },
    speaks && { name: "Prompt", cell: (episode) => h("td.wide.prose", episode.prompt) },
    { name: speaks ? "Reply" : "Outcome", cell: (episode) => h("td.wide.prose", outcome(episode)) },
    episodes.some((episode) => episode.answer) && { name: "Expected", cell: (episode) => h("td.wide.prose.expected", episode.answer) },
    { name: "Reward", cell: (episode) => h("td.number", num(episode.reward)) },
    episodes.some((episode) => episode.advantage != null) && { name: "Advantage", cell: ({ advantage }) => h(`td.number.${toneOf(advantage)}`, num(advantage, true)) },
    speaks && { name: "Tokens", cell: (episode) => h("td.number", num(episode.length)) },
  ]);
  const headings = columns.map((column) => column.name);
  return table(headings, episodes.map((episode) => row(headings, columns.map((column) => column.cell(episode)))));
}

function listStatus({ episodes, first, total, searching, is_kept }, { step }) {
  const range = episodes.length ? `Episodes ${num(first)} to ${num(first + episodes.length - 1)}` : "No episode";
  if (searching != null) return `${range} so far. Searching from step ${num(searching)}…`;
  if (episodes.length) return total == null ? `${range}, newest first.` : `${range}, of ${num(total)} in all.`;
  if (!is_kept) return `No such episodes are kept${step ? ` for step ${step}` : ""}. Training drops the oldest past rollouts.max_mb, and sapwood eval keeps none.`;
  return total ? `This page is past the last. There are ${num(total)} episodes in all.` : "No episode matches.";
}

/**
 * Appends a page of episodes, and returns what brings it up to date. New steps are listed as they come, unless
 * that would move what is being read: lower down, or on a later page, they are only offered.
 */
function episodeList(view, name, given, visit, onReply = () => {}) {
  const [list, status, pages] = [h("div.card"), h("span", { role: "status" }), h("nav.ways", { "aria-label": "Pages" })];
  const { page = 1, until, ...filter } = given;
  const showNewer = () => {
    if (until) location.hash = link(name, filter);
    else open();
  };
  const newer = h("button.primary.newer", { hidden: true, onclick: showNewer });
  const pageLink = (text, page) => h("a.button", { href: link(name, page > 1 ? { ...filter, page, until: visit.until } : filter) }, text);
  view.append(list, h("p.more", status, pages), newer);
  visit.until ??= until;
  return async () => {
    const follows = visit.until == null || (!until && !(view.ariaBusy === "true" ? visit.scroll : scrollY));
    const reply = await api("episodes", follows ? given : { ...given, until: visit.until });
    const { latest } = reply;
    if (follows) visit.until = latest;
    list.hidden = !reply.episodes.length;
    patch(list, episodeTable(given, reply.episodes));
    patch(status, listStatus(reply, given));
    patch(pages, page > 1 && pageLink("Previous", page - 1), reply.has_more && pageLink("Next", +page + 1));
    newer.hidden = !(latest > visit.until && !(given.step <= visit.until));
    newer.textContent = `Show newer episodes, up to step ${num(latest)}`;
    onReply(reply);
    return { isPartial: reply.searching != null };
  };
}

function episodesView(view, given, visit) {
  view.append(runHeading(given.id, "episodes"), filterForm(given));
  return episodeList(view, "episodes", given, visit);
}

/** Once the tasks have changed, the same number names another task. So each set of tasks gets its own chart. */
function taskView(view, given, visit) {
  const [charts, cards] = [h("section.history"), []];
  view.append(runHeading(given.id), h("h2", `${KINDS[given.kind ?? "train"]} task ${given.task} across steps`), charts);
  const showPart = ({ text, segments }, place, parts) => {
    if (!cards[place]) {
      cards[place] = chart("Reward", "mean and range, by step", { absent: "No episode of this task has been kept" });
      charts.append(...present([text && h("p.break", `${text}. From there on, task ${given.task} may be another question.`), cards[place]]));
    }
    cards[place].hidden = !segments.length && parts.length > 1;
    cards[place].show([{ curve: segments.length ? { segments } : null, breaks: [] }]);
  };
  return episodeList(view, "task", given, visit, ({ history }) => history.forEach(showPart));
}

/** Marks every occurrence of `q`, which may span several tokens. */
function highlight(view, q) {
  const pattern = new RegExp(q.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
  const ranges = [...view.querySelectorAll(".text, .call, pre")].flatMap((block) => {
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    let [node, passed] = [walker.nextNode(), 0];
    const at = (offset) => {
      while (passed + node.length < offset) [passed, node] = [passed + node.length, walker.nextNode()];
      return [node, offset - passed];
    };
    return [...block.textContent.matchAll(pattern)].map((found) => {
      const range = new Range();
      range.setStart(...at(found.index));
      range.setEnd(...at(found.index + found[0].length));
      return range;
    });
  });
  CSS.highlights.set("found", ranges.reduce((marks, range) => marks.add(range), new Highlight()));
  return ranges;
}

async function groupView(view, { line, q, ...given }) {
  const { id, kind, step } = given;
  view.append(runHeading(id));
  const group = await api("group", given);
  const [place, task] = [group.groups.indexOf(group.group), group.episodes[0].task];
  const speaks = group.episodes.some((episode) => episode.turns.length);
  const neighbour = (name, number) => number != null && h("a.button", { id: name, href: link("group", { ...given, group: number }) }, name);
  const ways = [
    neighbour("Previous", group.groups[place - 1]),
    neighbour("Next", group.groups[place + 1]),
    recurs(kind, speaks) && h("a.button", { href: link("task", { id, kind, task }) }, `Task ${task} across steps`),
    h("a.button", { href: worstLink(id, step, kind) }, "Worst of this step"),
  ];
  const title = h("h2", `${KINDS[kind]}, step ${num(+step)}, group ${place + 1} of ${group.groups.length}`);
  view.append(h("div", h("div.heading", title, h("nav.ways", { "aria-label": "Groups" }, ways)), opening(group), speaks && shadeKey(), episodeCards(group, gifsOf(id))));
  const chosen = view.querySelector(`.episode[data-line="${Number(line)}"]`);
  const found = q && highlight(view, q).find((range) => chosen?.contains(range.endContainer));
  chosen?.classList.add("chosen");
  if (found) found.endContainer.parentElement.scrollIntoView({ block: "center" });
  else chosen?.scrollIntoView({ block: "nearest" });
}
