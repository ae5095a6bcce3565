// Show the state. Names only ever become text nodes and attribute values, never markup.

const cards = [...document.querySelectorAll("article")];
const buttonLabels = new WeakMap();
const drawnAs = new WeakMap();
const LAST_DIGIT = 9;

// Each tab has its own view, so it is not stored.
const view = {
  current: null, // The card that keys act on, or null after the last one.
  listing: null, // The card that lists all the classes.
  asked: null, // The card on which Enter has asked whether its text is a new class.
};

function byId(id) {
  return document.getElementById(id);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function nameElement(name) {
  return element("bdi", {}, spelt(name));
}

function classButton({ label, key, hint, isNew }) {
  const button = element("button", { type: "button", className: isNew ? "new" : "" });
  if (key <= LAST_DIGIT) button.dataset.key = key;
  if (key <= LAST_DIGIT || hint) button.append(element("kbd", {}, hint || key));
  button.append(isNew ? "Add the new class " : "", nameElement(label));
  buttonLabels.set(button, label);
  return button;
}

// Leave a part alone unless what it shows has changed. That keeps its focus, and keeps a long page quick.
function redraw(part, shown, drawPart) {
  const description = JSON.stringify(shown);
  if (drawnAs.get(part) === description) return;
  drawnAs.set(part, description);
  drawPart();
}

function drawButtons(holder, buttons) {
  redraw(holder, buttons, () => holder.replaceChildren(...buttons.map(classButton)));
}

function readingOn(index) {
  const digest = page.digests[index];
  return typedOn(digest) ? readingOf(typedOn(digest), newClasses(digest)) : undefined;
}

function suggestionsOn(index, reading) {
  if (!reading) {
    const all = view.listing === index ? [...page.classes].sort(new Intl.Collator([], { numeric: true }).compare) : [];
    return all.map((label) => ({ label }));
  }
  const offers = reading.matches.map((label) => ({ label, hint: label === reading.label && "Enter" }));
  const newClass = { label: typedOn(page.digests[index]), isNew: true, hint: view.asked === index && "Enter" };
  return reading.isNew ? [...offers, newClass] : offers;
}

function adviceOn(index, reading) {
  if (reading?.isOpen) return "Several classes fit. Type more, or choose one.";
  if (reading?.refusal) return reading.refusal;
  return reading && view.asked === index ? "No class has that name. To add it, press Enter again." : "";
}

function noteOn(digest) {
  const label = labelOf(digest);
  const mark = state.marks[digest];
  if (label !== undefined) {
    return ` (${isNewClass(label) ? "a new class, " : ""}${isSaved(digest) ? "saved" : "not saved yet"})`;
  }
  return mark ? `Not marked. The mark “${spelt(nameIn(mark))}” does not count: ${whyVoid(digest)}.` : "Not marked";
}

function drawCard(card, index) {
  const digest = page.digests[index];
  const label = labelOf(digest);
  const text = state.drafts[digest] ?? "";
  const note = noteOn(digest);
  card.classList.toggle("current", index === view.current);
  redraw(card, [label, text, note, state.added, view.listing === index, view.asked === index], () => {
    const reading = readingOn(index);
    const added = state.added.map((name, slot) => ({ label: name, key: page.numbered + slot + 1 }));
    drawButtons(card.querySelector(".added"), added.filter((button) => button.label !== null));
    drawButtons(card.querySelector(".suggestions"), suggestionsOn(index, reading));
    for (const button of card.querySelectorAll(".choices button:not([data-clear], [data-list])")) {
      button.setAttribute("aria-pressed", buttonLabels.get(button) === label);
    }
    const field = card.querySelector("input");
    if (field.value !== text) field.value = text;
    card.querySelector("[data-list]")?.setAttribute("aria-expanded", view.listing === index);
    card.querySelector("[data-clear]").disabled = !state.marks[digest] && !text;
    card.querySelector(".advice").textContent = adviceOn(index, reading);
    card.querySelector(".mark bdi").textContent = spelt(label ?? "");
    card.querySelector(".mark .note").textContent = note;
    if (label === undefined) delete card.dataset.mark;
    else card.dataset.mark = label;
  });
}

function drawHeader() {
  const marked = markedImages();
  const unsaved = unsavedImages().length;
  byId("count").value = `${marked.filter((digest) => onPage.has(digest)).length} of ${cards.length}`;
  if (unsaved) byId("saved").value = `${unsaved} not saved yet`;
  else byId("saved").value = marked.length ? "All saved" : "Nothing to save";
  byId("saved").classList.toggle("unsaved", unsaved > 0);
  byId("save").disabled = !marked.length && !unsaved;
  byId("undo").disabled = !state.history.length && !Object.keys(state.drafts).some(typedLabel);
}

function drawTotals() {
  const counts = new Map();
  for (const label of markedImages().map(labelOf)) counts.set(label, (counts.get(label) ?? 0) + 1);
  const entries = [...counts].map(([label, count]) =>
    element("li", {}, nameElement(label), `${isNewClass(label) ? " (a new class)" : ""}: ${count}`),
  );
  byId("totals").replaceChildren(...entries);
  byId("renamed").hidden = state.saves < 2;
  byId("file").textContent = fileText();
}

function drawMarksWithoutCard() {
  const rows = withoutCard().map((digest) => [digest, state.marks[digest].path, labelOf(digest), noteOn(digest)]);
  const counting = rows.filter(([, , label]) => label !== undefined).length;
  byId("earlier").hidden = !rows.length;
  byId("carried").hidden = !counting;
  byId("carried").querySelector("b").textContent = counting;
  const holder = byId("earlier").querySelector("ul");
  const entry = ([digest, path, label, note]) => {
    const text = element("span", {}, nameElement(path), ": ", nameElement(label ?? ""), note);
    return element("li", {}, element("button", { type: "button", value: digest }, "Clear"), text);
  };
  redraw(holder, rows, () => holder.replaceChildren(...rows.map(entry)));
}

function draw() {
  cards.forEach(drawCard);
  drawHeader();
  drawTotals();
  drawMarksWithoutCard();
}

function say(text) {
  byId("message").value = text;
}
