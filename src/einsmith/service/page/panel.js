// The panel of one job. Cancel is there only while the panel shows a job, and is for that job.
import { Refusal, address, ask, byId, dateOf, write } from "./common.js";
import { drawCurve } from "./curve.js";

const ENDED = ["done", "cancelled", "failed"];
let shown = null;

const pathOf = (id) => `jobs/${encodeURIComponent(id)}`;

// Fetches only what has changed. Trials are measured again as a job resumes or ends, and then all
// is read anew. It gives null if there is no such job.
export async function fetchJob(id) {
  const path = pathOf(id);
  const job = await ask(path).catch((error) => {
    if (error.status !== 404) throw error;
  });
  if (job?.id !== id) return null;
  const stage = [id, job.state, job.note, job.crashes].join();
  const known = shown?.stage === stage ? shown : { trials: [] };
  const isBehind = known.trials.length < job.tried;
  const fresh = isBehind ? await ask(`${path}/trials?after=${known.trials.length}`) : [];
  const source = known.job?.config === job.config ? known.source : await ask(`${path}/source`);
  return { job, stage, source, trials: [...known.trials, ...fresh] };
}

export function closePanel() {
  shown = null;
  byId("job").hidden = byId("absent").hidden = true;
  write(byId("refusal"), "");
}

export function showAbsence(id) {
  closePanel();
  write(byId("absent"), `There is no job ${id}. The oldest ended jobs are not kept.`);
  byId("absent").hidden = false;
}

export function showJob(next) {
  const { job } = next;
  const hasEnded = ENDED.includes(job.state);
  const facts = [job.state, job.model || job.device, `${job.elapsed.toFixed(1)} s`];
  const ending = job.finished ? `, ended ${dateOf(job.finished).toLocaleString()}` : "";
  write(byId("job-title"), `Job ${job.number}`);
  write(byId("job-facts"), facts.join(" · "));
  write(byId("job-dates"), `Submitted ${dateOf(job.created).toLocaleString()}${ending}`);
  write(byId("job-note"), [job.error, job.note].filter(Boolean).join("\n"));
  byId("job-note").className = job.error ? "error" : "";
  write(byId("program"), job.program);
  write(byId("arguments"), job.arguments);
  byId("cancel").hidden = hasEnded;
  byId("cancel").disabled = job.state === "cancelling";
  if (hasEnded || job.state === "cancelling") write(byId("refusal"), "");
  byId("records").hidden = !job.has_report;
  byId("records").href = address(`${pathOf(job.id)}/records`);
  write(byId("source-title"), job.config ? `Source of trial ${job.best_step}` : "Source, untuned");
  write(byId("source"), next.source);
  if (shown?.stage !== next.stage || shown.trials.length !== next.trials.length) {
    const planned = hasEnded ? 0 : job.trials;
    drawCurve(byId("curve"), next.trials, planned, job.has_report ? job.best_step : 0);
  }
  byId("absent").hidden = true;
  byId("job").hidden = false;
  shown = next;
}

// In a narrow window the panel is below the list.
export function revealPanel() {
  const panel = byId(shown ? "job" : "absent");
  const isBelow = panel.offsetTop > byId("list").offsetTop;
  if (isBelow || panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
}

export function onCancel(refresh) {
  byId("cancel").addEventListener("click", async (event) => {
    // The second half of a double click may be on a panel that the first half opened.
    if (!shown || event.detail > 1) return;
    const { id } = shown.job;
    byId("cancel").disabled = true;
    try {
      await ask(`${pathOf(id)}/cancel`, { method: "POST" });
    } catch (error) {
      const cause = error instanceof Refusal ? error.message : "the service does not answer";
      if (shown?.job.id === id) write(byId("refusal"), `The cancel was not confirmed: ${cause}.`);
    }
    refresh();
  });
}
