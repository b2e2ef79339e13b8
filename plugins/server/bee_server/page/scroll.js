// The view follows the text as it grows, until the user scrolls up or selects some of it.

import { byId } from "./dom.js";

const view = document.querySelector("main");
let following = true;
let lastTop = 0;

const isAtEnd = () => view.scrollHeight - view.scrollTop - view.clientHeight < 2;

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && view.contains(selection.anchorNode);
}

function keepUp() {
  if (view.scrollTop !== lastTop) following = isAtEnd() || (following && view.scrollTop > lastTop);
  if (following && !isSelecting()) view.scrollTop = view.scrollHeight;
  lastTop = view.scrollTop;
  byId("to-end").hidden = isAtEnd();
}

export function follow() {
  view.scrollTop = view.scrollHeight;
  [following, lastTop] = [true, view.scrollTop];
}

view.addEventListener("scroll", keepUp);
// What the user unfolds should open where it is.
view.addEventListener("click", ({ target }) => {
  if (target.closest("summary")) following = false;
});
const sizes = new ResizeObserver(keepUp);
sizes.observe(view);
sizes.observe(byId("messages"));
byId("to-end").addEventListener("click", () => {
  follow();
  byId("input").focus();
});
