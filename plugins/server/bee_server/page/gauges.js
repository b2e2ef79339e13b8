// The live figures above the composer.

import { byId } from "./dom.js";

const count = (number) => Math.round(number).toLocaleString("en");

function size(bytes) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes >= 1024) return `${(mebibytes / 1024).toFixed(1)} GiB`;
  return `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

export function showGauges({ timings, live }, contextSize) {
  const accepted = timings.draft_n_accepted / timings.draft_n;
  const meanDrafts = timings.draft_n ? timings.draft_n / timings.verify_steps : 0;
  byId("speed").textContent = `${timings.predicted_per_second.toFixed(1)} tokens/s`;
  byId("depth").textContent = `${live.draft_depth} (${meanDrafts.toFixed(1)} drafts a step)`;
  byId("accepted").textContent = timings.draft_n
    ? `${count(100 * accepted)}% of ${count(timings.draft_n)}`
    : "–";
  byId("context").textContent = `${count(live.context_tokens)} of ${count(contextSize)}`;
  byId("cache").textContent = `${size(live.cache_bytes)} of ${size(live.cache_capacity_bytes)}`;
}
