// The list of jobs, a page at a time.
import { ask, byId, dateOf, write } from "./common.js";
import { duration } from "./curve.js";

const PAGE = 100;
const rows = new Map();
// The job number that each page after the first begins below. The last is that of the one in view.
let starts = [];
let lastNumber;

export function fetchList() {
  const query = new URLSearchParams({ limit: PAGE + 1, search: byId("search").value });
  if (byId("filter").value) query.set("state", byId("filter").value);
  if (starts.length) query.set("before", starts.at(-1));
  return ask(`jobs?${query}`);
}

function fillRow(row, job) {
  const cell = (selector) => row.querySelector(selector);
  const { best_seconds: best, default_seconds: first } = job;
  const created = dateOf(job.created);
  write(cell(".number"), String(job.number));
  write(cell(".program a"), job.program.slice(0, 300));
  cell(".program a").href = `#${job.id}`;
  write(cell(".program small"), `${job.target}  ${job.arguments}`.slice(0, 300));
  cell("time").dateTime = created.toISOString();
  write(cell("time span"), created.toLocaleDateString());
  write(cell("time small"), created.toLocaleTimeString());
  write(cell(".state"), job.state);
  cell(".state").dataset.state = job.state;
  cell("progress").value = job.progress;
  write(cell(".progress small"), job.trials ? `${job.tried} of ${job.trials}` : `${job.tried} tried`);
  write(cell(".best"), best ? duration(best) : "");
  write(cell(".gain"), best && first ? `${(first / best).toFixed(2)}×` : "");
}

export function showList({ jobs: found, counts }, choose) {
  const body = byId("jobs");
  const jobs = found.slice(0, PAGE);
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
      row.addEventListener("click", () => choose(job.id));
      rows.set(job.id, row);
    }
    const row = rows.get(job.id);
    fillRow(row, job);
    if (body.children[place] !== row) body.insertBefore(row, body.children[place] ?? null);
  });
  const some = Object.entries(counts).filter(([, count]) => count);
  write(byId("counts"), some.map(([state, count]) => `${count} ${state}`).join(", "));
  lastNumber = jobs.at(-1)?.number;
  byId("empty").hidden = jobs.length > 0;
  byId("newer").hidden = !starts.length;
  byId("older").hidden = found.length <= PAGE;
}

export function markRow(chosen) {
  for (const [id, row] of rows) row.classList.toggle("selected", id === chosen);
}

export function onListChange(refresh) {
  const turnTo = (pages) => () => {
    starts = pages();
    byId("jobs").closest(".scroll").scrollTop = 0;
    refresh();
  };
  byId("older").addEventListener("click", turnTo(() => [...new Set([...starts, lastNumber])]));
  byId("newer").addEventListener("click", turnTo(() => starts.slice(0, -1)));
  byId("filter").addEventListener("change", turnTo(() => []));
  byId("search").addEventListener("input", turnTo(() => []));
}
