// The live figures above the composer.

import { byId, count } from "./dom.js";

function size(bytes) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes >= 1024) return `${(mebibytes / 1024).toFixed(1)} GiB`;
  return `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

/** `figures` are a chunk's, with the `props` of the model that wrote it. Null hides them. */
export function showGauges(figures) {
  byId("gauges").hidden = !figures;
  if (!figures) return;
  const { timings, live, props } = figures;
  const contextSize = props.default_generation_settings.n_ctx;
  byId("gauges").classList.toggle("no-drafts", !props.strategies.length);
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
