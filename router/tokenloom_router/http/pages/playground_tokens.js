// A reply's tokens, coloured by their probabilities, and the alternatives of the one that is pointed at.

const tokenOfSpan = new WeakMap();
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/**
 * Adds text of one kind, "reasoning" or "answer", to a reply, and empties `tokens`. Text may be held back for some
 * tokens, as half a character is. It then stands for the least likely of them.
 */
function write(reply, kind, text, tokens) {
  const part = reply.lastChild?.className === kind ? reply.lastChild : add(reply, "span", kind);
  if (!tokens.length) {
    part.append(text);
    return;
  }
  const token = tokens.splice(0).reduce((a, b) => (b.logprob < a.logprob ? b : a));
  const span = add(part, "span", "token", text);
  span.style.setProperty("--p", Math.exp(token.logprob));
  span.tabIndex = span.previousSibling ? -1 : 0;
  span.setAttribute("aria-describedby", "odds");
  tokenOfSpan.set(span, token);
}

function showAlternatives(span) {
  const token = tokenOfSpan.get(span);
  const odds = $("odds");
  odds.hidden = !token;
  if (!token) return;

  const isChosen = (other) => other.token === token.token && other.logprob === token.logprob;
  const listed = token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token];
  odds.replaceChildren();
  for (const one of listed) {
    const row = add(odds, "div", isChosen(one) ? "chosen" : "");
    row.style.setProperty("--p", Math.exp(one.logprob));
    add(row, "code", "", JSON.stringify(one.token));
    add(row, "span", "", percent(Math.exp(one.logprob)));
  }

  const box = span.getBoundingClientRect();
  const fitsBelow = box.bottom + odds.offsetHeight + 12 < innerHeight;
  odds.style.left = `${Math.max(4, Math.min(box.left, innerWidth - odds.offsetWidth - 4))}px`;
  odds.style.top = `${fitsBelow ? box.bottom + 6 : box.top - odds.offsetHeight - 6}px`;
}

addEventListener("pointerover", (event) => showAlternatives(event.target));
addEventListener("focusin", (event) => showAlternatives(event.target));
$("chat").onscroll = () => showAlternatives($("chat").querySelector(".token:hover") ?? document.activeElement);
$("chat").onkeydown = ({ key, target }) => {
  if (key === "Escape") $("odds").hidden = true;
  if (key === "ArrowLeft" && tokenOfSpan.has(target)) target.previousSibling?.focus();
  if (key === "ArrowRight" && tokenOfSpan.has(target)) target.nextSibling?.focus();
};
