// The placeholder that a panel shows while it waits for the kernel, so that stale data never gets a new label.
import { fill, h } from "./dom.js";

export function waitingNotice(text = "Waiting for the kernel…") {
  const advice = "A busy kernel answers when its cell ends. If it has been restarted, run this cell again.";
  return h("div.waiting.muted", {}, text, h("div.advice", {}, advice));
}

/**
 * Returns a function that asks the store a question, and shows the placeholder in `element` meanwhile.
 * It gives null if a later call has superseded it. An undefined question only shows the placeholder.
 * Old content that carries its own label may stay for `grace` milliseconds.
 */
export function latestAnswer(store, element, grace = 0) {
  let turn = 0;
  return async (question) => {
    const mine = ++turn;
    const height = element.offsetHeight;
    let isAnswered = false;
    const empty = () => {
      if (isAnswered || mine !== turn) return;
      element.style.height = `${height}px`; // so that the page does not jump
      fill(element, waitingNotice());
    };
    element.setAttribute("aria-busy", true);
    if (grace) setTimeout(empty, grace);
    else if (question === undefined || (question && !store.known(question))) empty();
    if (question === undefined) return null;
    const answer = await (question && store.ask(question));
    isAnswered = true;
    if (mine !== turn) return null;
    element.style.height = "";
    element.setAttribute("aria-busy", false);
    return answer || {};
  };
}
