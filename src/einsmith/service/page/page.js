// Everything from the service goes in as textContent, so a program is never read as markup.
import { drawCurve, duration } from "./curve.js";

const ENDED = ["done", "cancelled", "failed"];
const PAGE = 100;
const MOST_SHOWN = 1000;
const byId = (id) => document.getElementById(id);
const rows = new Map();
let shown = { id: null, trials: [], sourceOf: null, hasEnded: false };
let limit = PAGE;
let round = 0;
let timer;

function address(path) {
  // A browser refuses to fetch an address that holds a password, as the page's own may.
  return new URL(`api/v1/${path}`, location.origin + location.pathname).href;
}

async function ask(path, options) {
  const response = await fetch(address(path), options);
  if (!response.ok) throw new Error((await response.json()).error);
  return response.headers.get("content-type").includes("json") ? response.json() : response.text();
}

// Writing the same text again would drop the reader's selection.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function fillRow(row, job, isSelected) {
  const cell = (selector) => row.querySelector(selector);
  const { best_seconds: best, default_seconds: first } = job;
  row.className = isSelected ? "selected" : "";
  write(cell(".number"), String(job.number));
  write(cell(".program a"), job.program.slice(0, 300));
  cell(".program a").href = `#${job.id}`;
  write(cell(".program small"), `${job.target}  ${job.arguments}`.slice(0, 300));
  write(cell(".state"), job.state);
  cell(".state").dataset.state = job.state;
  cell("progress").value = job.progress;
  write(cell(".progress small"), job.trials ? `${job.tried} of ${job.trials}` : `${job.tried} tried`);
  write(cell(".best"), best ? duration(best) : "");
  write(cell(".gain"), best && first ? `${(first / best).toFixed(2)}×` : "");
}

function showList({ jobs, counts }, selected) {
  const body = byId("jobs");
  const present = new Set(jobs.map((job) => job.id));
  for (const [id, row] of rows) {
    if (!present.has(id)) {
      row.remove();
      rows.delete(id);
    }
  }
  jobs.forEach((job, place) => {
    if (!rows.has(job.id)) {
      const row = byId("row").content.firstElementChild.cloneNode(true);
      row.addEventListener("click", () => (location.hash = job.id));
      rows.set(job.id, row);
    }
    const row = rows.get(job.id);
    fillRow(row, job, job.id === selected);
    if (body.children[place] !== row) body.insertBefore(row, body.children[place] ?? null);
  });
  const some = Object.entries(counts).filter(([, count]) => count);
  write(byId("counts"), some.map(([state, count]) => `${count} ${state}`).join(", "));
  byId("empty").hidden = jobs.length > 0;
  byId("older").hidden = jobs.length < limit || limit >= MOST_SHOWN;
}

// Fetches only what has changed. As a job ends its finalists are timed again, so all is read anew.
async function fetchJob(id) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const job = await ask(path);
  const hasEnded = ENDED.includes(job.state);
  const known = shown.id === id && shown.hasEnded === hasEnded ? shown : { trials: [] };
  const isBehind = known.trials.length < job.tried;
  const fresh = isBehind ? await ask(`${path}/trials?after=${known.trials.length}`) : [];
  const source = known.sourceOf === job.config ? known.source : await ask(`${path}/source`);
  return { id, job, hasEnded, source, sourceOf: job.config, trials: [...known.trials, ...fresh] };
}

function showJob(next) {
  const { job } = next;
  const facts = [job.state, job.device, `${job.elapsed.toFixed(1)} s`];
  write(byId("job-title"), `Job ${job.number}`);
  write(byId("job-facts"), facts.join(" · "));
  write(byId("job-note"), job.error ?? job.note);
  byId("job-note").className = job.error ? "error" : "";
  write(byId("program"), job.program);
  write(byId("arguments"), job.arguments);
  byId("cancel").hidden = next.hasEnded;
  byId("cancel").disabled = job.state === "cancelling";
  byId("records").hidden = !job.has_report;
  byId("records").href = address(`jobs/${job.id}/records`);
  write(byId("source-title"), job.config ? `Source of trial ${job.best_step}` : "Source, untuned");
  write(byId("source"), next.source);
  const isSame = shown.id === next.id && shown.hasEnded === next.hasEnded;
  if (!isSame || shown.trials.length !== next.trials.length) {
    const planned = next.hasEnded ? 0 : job.trials;
    drawCurve(byId("curve"), next.trials, planned, job.has_report ? job.best_step : 0);
  }
  shown = next;
}

function complain(error) {
  byId("trouble").hidden = !error;
  const isOffline = error instanceof TypeError;
  write(byId("trouble"), isOffline ? "The service does not answer." : (error?.message ?? ""));
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  try {
    const state = byId("filter").value;
    const list = await ask(`jobs?limit=${limit}${state && `&state=${state}`}`);
    const busiest = list.jobs.find((job) => job.state === "running") ?? list.jobs[0];
    const selected = location.hash.slice(1) || busiest?.id;
    if (mine !== round) return;
    showList(list, selected);
    const next = selected && (await fetchJob(selected));
    if (mine !== round) return;
    byId("job").hidden = !next;
    if (next) showJob(next);
    complain(null);
  } catch (error) {
    complain(error);
  }
  if (mine === round) timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
}

async function showDevices() {
  try {
    const counts = new Map();
    for (const { device } of (await ask("service")).devices) {
      counts.set(device.name, (counts.get(device.name) ?? 0) + 1);
    }
    const names = [...counts].map(([name, count]) => (count > 1 ? `${count} × ${name}` : name));
    write(byId("devices"), names.join(" · ") || "no devices");
  } catch {
    write(byId("devices"), "no devices within reach");
  }
  setTimeout(showDevices, 10000);
}

byId("cancel").addEventListener("click", () => {
  ask(`jobs/${shown.id}/cancel`, { method: "POST" }).then(refresh, complain);
});
byId("older").addEventListener("click", () => {
  limit += PAGE;
  refresh();
});
byId("filter").addEventListener("change", refresh);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
showDevices();
