// What a part shows while it waits for the kernel: never its old content, which belongs to another label.
import { fill, h } from "./dom.js";

export function waitingNotice(text = "Waiting for the kernel…") {
  const advice = "A busy kernel answers when its cell ends. If it has been restarted, run this cell again.";
  return h("div.waiting.muted", {}, text, h("div.advice", {}, advice));
}

/**
 * Asks on behalf of `element`, which is emptied meanwhile. An answer that has been overtaken is null.
 * A question that is undefined is one that will follow.
 * `grace` is the milliseconds for which the old content may stay, where it bears a label of its own.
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
