"use strict";
// The reply's text reaches the page only through textContent, never as markup.
const details = JSON.parse(document.getElementById("data").textContent);
const reply = document.getElementById("reply");
const tokens = [...reply.querySelectorAll("span")];
const steps = new Map(tokens.map((token, step) => [token, step]));
let current, tabStop;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function show(token) {
  if (!steps.has(token) || token === current) return;
  current?.classList.remove("current");
  (current = token).classList.add("current");
  const facts = { step: steps.get(token), ...details[steps.get(token)] };
  for (const field of document.querySelectorAll("#details [data-field]")) field.textContent = facts[field.dataset.field];
  document.getElementById("events").replaceChildren(...facts.events.map((line) => element("li", line)));
  const table = document.getElementById("alternatives");
  table.hidden = !facts.alternatives.length;
  table.tBodies[0].replaceChildren(...facts.alternatives.map((row) => element("tr", ...row.map((cell) => element("td", cell)))));
}

// The reply is one stop of the Tab key, however long it is.
function moveTabStop(token) {
  token.tabIndex = 0;
  if (tabStop !== token) tabStop?.removeAttribute("tabindex");
  tabStop = token;
}

function focus(token) {
  if (!steps.has(token)) return;
  token.tabIndex = 0;
  token.focus();
  moveTabStop(token);
}

const isMarked = (token) => "signs" in token.dataset;
const moves = {
  arrowright: (step) => tokens[step + 1],
  arrowleft: (step) => tokens[step - 1],
  home: () => tokens[0],
  end: () => tokens.at(-1),
  n: (step) => tokens.slice(step + 1).find(isMarked),
  p: (step) => tokens.slice(0, step).findLast(isMarked),
};

reply.addEventListener("mouseover", (event) => show(event.target));
reply.addEventListener("focusin", (event) => show(event.target));
reply.addEventListener("click", (event) => getSelection().isCollapsed && focus(event.target));
reply.addEventListener("keydown", (event) => {
  const move = moves[event.key.toLowerCase()];
  if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  focus(move(steps.get(event.target)));
});

const roles = [...document.querySelectorAll("#legend button")];
for (const button of roles) {
  button.addEventListener("click", () => {
    const role = button.ariaPressed === "true" ? null : button.value;
    for (const other of roles) other.ariaPressed = String(other.value === role);
    for (const token of tokens) token.classList.toggle("picked", token.dataset.role === role && token.matches(".spared"));
  });
}

if (tokens.length) {
  moveTabStop(tokens[0]);
  show(tokens.find(isMarked) ?? tokens[0]);
}
