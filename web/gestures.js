// A panel lies on top of the canvas, and would swallow the gestures that pan and zoom it.

import { app } from "../../scripts/app.js";

const MIDDLE = 1;

function passOn(event) {
  event.preventDefault();
  event.stopPropagation();
  app.canvas.canvas.dispatchEvent(new event.constructor(event.type, event));
}

export function passGesturesToCanvas(panel) {
  panel.addEventListener("wheel", (event) => {
    const room = event.deltaY < 0 ? panel.scrollTop : panel.scrollHeight - panel.clientHeight - panel.scrollTop;
    if (room <= 1 || event.ctrlKey || event.metaKey) passOn(event);
  });
  // The canvas captures the pointer, and so gets the rest of the drag.
  panel.addEventListener("pointerdown", (event) => {
    if (event.button === MIDDLE) passOn(event);
  });
  // On Linux a middle click pastes, and the frontend would then add the nodes that were last copied.
  for (const type of ["pointerup", "auxclick"]) {
    panel.addEventListener(type, (event) => {
      if (event.button === MIDDLE) event.preventDefault();
    });
  }
}
