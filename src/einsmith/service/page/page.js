// Keeps the list and the panel up to date, and says so when it cannot.
import { Refusal, ask, byId, write } from "./common.js";
import { fetchList, markRow, onListChange, showList } from "./list.js";
import { closePanel, fetchJob, onCancel, revealPanel, showAbsence, showJob } from "./panel.js";

const SILENCE = "The service does not answer.";
const SILENCE_MILLISECONDS = 4000;

// The panel's job. Once there is one, only the user changes it.
let chosen = location.hash.slice(1);
let isToReveal = Boolean(chosen);
let lastAnswer = null;
let round = 0;
let timer;

function choose(id) {
  if (id !== chosen) closePanel();
  chosen = id;
  isToReveal = true;
  location.hash = id;
  markRow(id);
  refresh();
}

function complain(trouble) {
  byId("trouble").hidden = !trouble;
  write(byId("trouble"), trouble ?? "");
}

function markStale(cause) {
  complain(lastAnswer ? `${cause} This page is as of ${lastAnswer.toLocaleString()}.` : cause);
  document.body.classList.add("stale");
  byId("cancel").disabled = true;
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  // A hung service leaves a request open, with no error.
  const watchdog = setTimeout(markStale, SILENCE_MILLISECONDS, SILENCE);
  try {
    const list = await fetchList();
    if (mine !== round) return;
    chosen ||= (list.jobs.find((job) => job.state === "running") ?? list.jobs[0])?.id ?? "";
    showList(list, choose);
    markRow(chosen);
    if (chosen) {
      const next = await fetchJob(chosen);
      if (mine !== round) return;
      if (next) showJob(next);
      else showAbsence(chosen);
      if (isToReveal) revealPanel();
      isToReveal = false;
    }
    lastAnswer = new Date();
    document.body.classList.remove("stale");
    complain(list.trouble);
  } catch (error) {
    if (mine !== round) return;
    markStale(error instanceof Refusal ? `${error.message}.` : SILENCE);
  } finally {
    clearTimeout(watchdog);
  }
  timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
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

onCancel(refresh);
onListChange(refresh);
addEventListener("hashchange", () => {
  const id = location.hash.slice(1);
  if (id && id !== chosen) choose(id);
});
document.addEventListener("visibilitychange", refresh);
refresh();
showDevices();
