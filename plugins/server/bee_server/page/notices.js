// The two banners above the message box. Each shows one thing at a time.

import { button, byId, element, iconButton } from "./dom.js";

class Banner {
  constructor(id) {
    this.node = byId(id);
  }

  /** `actions` maps the label of each button to what it does. */
  show(text, actions = {}) {
    const closing = (action) => () => {
      this.clear();
      byId("input").focus();
      action?.();
    };
    const buttons = Object.entries(actions).map(([label, action]) => button(label, closing(action)));
    const dismiss = iconButton("close", "Dismiss", closing());
    this.node.replaceChildren(element("p", {}, text), ...buttons, dismiss);
  }

  clear() {
    this.node.replaceChildren();
  }
}

export const problem = new Banner("problem");
export const notice = new Banner("notice");
