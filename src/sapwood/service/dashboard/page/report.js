// The report: everything that it shows is in the page.

const data = JSON.parse(byId("data").textContent);
const gifSource = (step, number) => data.gifs[`${step}/${number}`];

/** One task at each of some steps. */
function sample(groups) {
  const stepColumn = (group) => h("div", h("h3", `Step ${num(group.step)}`), episodeCards(group, gifSource));
  return h("section.sample", opening(groups[0]), h("div.steps", groups.map(stepColumn)));
}

const samples = (title, tasks) => tasks.length > 0 && h("section", h("h2", title), tasks.map(sample));

document.title = `${data.run.id} · Sapwood report`;
startTheme();
byId("view").append(h("div.heading", h("h1", data.run.id)));
overview(byId("view"), gifSource)(data.run, data.mistakes);
if (data.held_out.length + data.training.length) {
  byId("view").append(h("div", shadeKey(), samples("The first held-out tasks", data.held_out), samples("Groups of the last step", data.training)));
}
