"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [find, order, previous, next, place, list] =
  ["find", "order", "previous", "next", "place", "runs"].map((id) => document.getElementById(id));
const PAGE = 25;
const LONG = 300;
let start = 0;

// Text only ever becomes text nodes, so nothing in a log can act as markup.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const folded = (label, text) =>
  element("details", "", element("summary", "", label), element("pre", "", text));
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const mark = (name) => element("span", `mark ${name}`, name);

async function unpack(number) {
  const text = atob(data.packs[Math.floor(number / data.size)]);
  const bytes = new Blob([Uint8Array.from(text, (letter) => letter.charCodeAt(0))]);
  const stream = bytes.stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).json())[number % data.size];
}

function hitItem([id, label, repeated, opened, snippet, signals]) {
  const marks = [mark(repeated ? "repeated" : "new"), opened ? mark("opened") : ""];
  const item = element("li", "", ...marks, label || id, element("div", "snippet", snippet));
  const parts = Object.entries(signals).sort((one, other) => other[1] - one[1]);
  if (parts.length > 1) {
    const lines = parts.map(([name, part]) => `${part.toFixed(3)} ${name.replaceAll("_", " ")}`);
    item.append(folded("Score by signal", lines.join("\n")));
  }
  return Object.assign(item, { title: id });
}

function timeline(run, setting) {
  const side = element("div", `side setting${setting}`, element("b", "name", data.settings[setting]));
  side.append(folded("Question", run.question));
  let searches = 0;
  for (const step of run.steps) {
    if (step.kind === "reasoning") {
      side.append(folded(`Reasoning: ${clipped(step.text, 70)}`, step.text));
      continue;
    }
    const label = { search: `Search ${searches + 1}`, find: `Find ${searches + 1}`, visit: "Opened", answer: "Answer" }[step.kind];
    side.append(element("p", "", element("b", "", `${label}: `), clipped(step.text, LONG)));
    if (step.text.length > LONG) side.append(folded("In full", step.text));
    if (!step.hits) continue;
    searches += 1;
    side.append(element("ol", "", ...step.hits.map(hitItem)));
    if (step.leads.length) side.append(folded(`${step.leads.length} leads`, step.leads.join("\n")));
    if (step.withheld.length) {
      side.append(folded(`${step.withheld.length} withheld`, step.withheld.join("\n")));
    }
    if (step.encoded) side.append(folded("The text that the encoder got", step.encoded));
  }
  return side;
}

function rowElement(row) {
  const runs = Object.entries(row.runs);
  const counts = runs.map(([setting, [, searches, repeats, visits]]) =>
    element("span", `name setting${setting}`,
      `searches ${searches}, repeats ${repeats}, visits ${visits}`));
  const summary = element("summary", "", row.question, element("small", "", ...counts));
  const details = element("details", "run", summary);
  details.addEventListener("toggle", async () => {
    const sides = runs.map(async ([setting, [number]]) => timeline(await unpack(number), setting));
    details.append(element("div", "sides", ...(await Promise.all(sides))));
  }, { once: true });
  return details;
}

function show(from) {
  const wanted = find.value.toLowerCase();
  const rows = data.rows.filter((row) => row.question.toLowerCase().includes(wanted));
  const weight = (row) => Math.max(...Object.values(row.runs).map((run) => run[order.value]));
  if (order.value !== "0") rows.sort((a, b) => weight(b) - weight(a));
  start = from;
  const end = Math.min(start + PAGE, rows.length);
  list.replaceChildren(...rows.slice(start, end).map(rowElement));
  place.textContent = rows.length ? `${start + 1} to ${end} of ${rows.length}` : "No such question";
  previous.disabled = start === 0;
  next.disabled = end === rows.length;
}

find.oninput = order.onchange = () => show(0);
previous.onclick = () => show(start - PAGE);
next.onclick = () => show(start + PAGE);
show(0);
list.firstChild.open = true;
