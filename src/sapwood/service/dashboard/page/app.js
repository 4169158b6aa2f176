// The dashboard: the URL's fragment names a view, and a view that can change is asked again every two seconds.

const POLL_MS = 2000;
const VIEWS = new Map([["", runsView], ["run", runView], ["compare", compareView], ["episodes", episodesView], ["task", taskView], ["group", groupView]]);
const link = (name, query) => `#/${name}?${new URLSearchParams(query)}`;

async function api(route, query) {
  const reply = await fetch(`${location.origin}${location.pathname}api/${route}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The server can't be reached.");
  });
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error.message);
  return body;
}

async function reportErrors(view, work) {
  let message = "";
  const result = await work().catch((error) => void (message = error.message));
  if (view.isConnected) byId("notice").textContent = message;
  return result;
}

/** What Back and Forward restore, for each entry of the browser's history: the scroll, the focus, and what a view adds. */
const visits = new Map();
let visit = {};

function enterVisit(isNavigation) {
  Object.assign(visit, { scroll: scrollY, focused: document.activeElement.id, unfolded: [...document.querySelectorAll("details")].map((part) => part.open) });
  if (!isNavigation || !visits.has(history.state)) {
    history.replaceState(Math.random(), "");
    visits.set(history.state, { focused: visit.focused });
  }
  return (visit = visits.get(history.state));
}

async function open(navigation) {
  const [name, search] = location.hash.slice(2).split("?");
  const query = new URLSearchParams(search);
  const [main, view, own] = [byId("view"), h("div", { "aria-busy": "true" }), enterVisit(navigation)];
  for (const drawn of Object.values(Chart.instances)) drawn.destroy();
  main.replaceChildren(view);
  scrollTo(0, 0);
  document.title = present([query.getAll("id").join(", "), name, "Sapwood"]).join(" · ");
  let refresh;
  let state = await reportErrors(view, async () => {
    refresh = await (VIEWS.get(name) ?? runsView)(view, Object.fromEntries(query), own, query);
    const first = await refresh?.();
    view.querySelectorAll("details").forEach((part, place) => (part.open = own.unfolded?.[place]));
    return own.unfolded?.includes(true) ? refresh?.() : first;
  });
  view.ariaBusy = "false";
  if (view.isConnected && own.scroll != null) scrollTo(0, own.scroll);
  if (view.isConnected && !view.contains(document.activeElement)) {
    (view.querySelector(`[id="${CSS.escape(own.focused)}"]`) ?? main).focus({ preventScroll: true });
  }
  let wake;
  view.addEventListener("toggle", () => wake?.(), true); // a part that unfolds may need more data
  while (refresh && view.isConnected) {
    if (!state?.isPartial) await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
    state = view.isConnected && !document.hidden && (await reportErrors(view, refresh));
  }
}

history.scrollRestoration = "manual";
byId("home").href = "#/";
startTheme();
addEventListener("hashchange", open);
open();
