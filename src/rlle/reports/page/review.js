// What the user does on review.html. There is one state: actions change it, `draw` shows it, and `save` writes it.

function storeAndDraw() {
  store();
  draw();
}

function isOpen(index) {
  return labelOf(page.digests[index]) === undefined;
}

// Which card is current, and whether it can be seen.

function viewTop() {
  return document.querySelector("header").getBoundingClientRect().bottom;
}

// At least half of the picture is there to see, or it fills half of the window.
function inView(index) {
  const box = cards[index].querySelector("figure > :first-child").getBoundingClientRect();
  const visible = Math.min(box.bottom, innerHeight) - Math.max(box.top, viewTop());
  return visible >= Math.min(box.height, innerHeight - viewTop()) / 2;
}

function reveal(index) {
  const fits = cards[index].offsetHeight < innerHeight - viewTop();
  cards[index].scrollIntoView({ block: fits ? "nearest" : "start" });
}

// The focus moves too, so that Enter never presses a button of a card that was left behind.
function select(index) {
  view.current = index;
  (cards[index] ?? document.querySelector("main")).focus({ preventScroll: true });
  draw();
}

function goTo(index) {
  select(index);
  if (index !== null) reveal(index);
}

function step(offset) {
  settleDrafts();
  storeAndDraw();
  goTo(Math.max(0, Math.min(cards.length - 1, (view.current ?? cards.length) + offset)));
}

function followScrolling() {
  if (document.activeElement.matches("input") || inView(view.current ?? cards.length - 1)) return;
  const visible = [...cards.keys()].filter(inView);
  if (visible.length) select(visible.find(isOpen) ?? visible[0]);
}

// Work goes on at the first card without a mark, counting from the one that was changed last.
function whereToResume() {
  const open = [...cards.keys()].filter(isOpen);
  const last = page.digests.indexOf(state.history.at(-1)?.digest);
  return open.find((index) => index >= last) ?? open[0] ?? null;
}

// What the user can do.

function choose(index, label, { scroll = true } = {}) {
  delete state.drafts[page.digests[index]];
  state.typing = null;
  Object.assign(view, { listing: null, asked: null });
  settleDrafts();
  setMark(page.digests[index], label);
  storeAndDraw();
  if (label === undefined) {
    say(`Image ${index + 1} has no mark.`);
    select(index);
    return;
  }
  // After the last card none is current, so that one key too many changes nothing.
  const next = index + 1 < cards.length ? index + 1 : null;
  say(`Image ${index + 1}: ${spelt(label)}.${next === null ? " That was the last one." : ""}`);
  if (scroll) goTo(next);
  else select(next);
}

function listClasses(index) {
  settleDrafts();
  delete state.drafts[page.digests[index]];
  view.listing = view.listing === index ? null : index;
  storeAndDraw();
  revealSuggestions(index);
}

function revealSuggestions(index) {
  cards[index].querySelector(".offers").scrollIntoView({ block: "nearest" });
}

function clearWithoutCard(digest) {
  settleDrafts();
  setMark(digest, undefined);
  storeAndDraw();
}

function undo() {
  settleDrafts();
  const change = state.history.pop();
  if (change) {
    putMark(change.digest, change.mark);
    state.added = change.added;
  }
  storeAndDraw();
  const index = onPage.get(change?.digest);
  if (index === undefined) return;
  say(`Undone. Image ${index + 1}${isOpen(index) ? " has no mark" : `: ${spelt(labelOf(change.digest))}`}.`);
  goTo(index);
}

function save() {
  settleDrafts();
  if (markedImages().length || unsavedImages().length) {
    const href = URL.createObjectURL(new Blob(["\ufeff", fileText()], { type: "text/csv" }));
    element("a", { href, download: "labels.csv" }).click();
    noteSaved();
    const renamed = state.saves > 1 ? " It may have a new name, such as labels (1).csv." : "";
    const unfinished = page.digests.findIndex(typedOn);
    if (unfinished < 0) say(`Your browser has downloaded labels.csv.${renamed}`);
    else say(`Saved, without the text on image ${unfinished + 1}, which is no class yet.`);
  }
  storeAndDraw();
}

// The mouse and the finger.

function indexOf(target) {
  return cards.indexOf(target.closest("article"));
}

function press(index, button, options) {
  if (button.matches("[data-list]")) listClasses(index);
  else choose(index, buttonLabels.get(button), options);
}

// A mark may scroll the page, so the second half of a double click would land on another card.
let ignoreDoubleClick = false;

document.addEventListener("mousedown", (event) => {
  if (event.detail > 1 && ignoreDoubleClick) event.preventDefault();
});

document.addEventListener("click", (event) => {
  if (event.detail > 1 && ignoreDoubleClick) return;
  const index = indexOf(event.target);
  const button = event.target.closest("button");
  ignoreDoubleClick = button !== null && button.id !== "undo";
  if (button?.id === "save") save();
  else if (button?.id === "undo") undo();
  else if (button && index < 0) clearWithoutCard(button.value);
  else if (button) press(index, button, { scroll: event.pointerType !== "touch" });
  else if (!event.target.matches("input")) {
    settleDrafts();
    storeAndDraw();
  }
});

document.addEventListener("focusin", ({ target }) => {
  if (indexOf(target) < 0 || indexOf(target) === view.current) return;
  view.current = indexOf(target);
  draw();
});

// The keyboard.

document.addEventListener("input", ({ target }) => {
  const index = indexOf(target);
  delete state.drafts[page.digests[index]];
  settleDrafts();
  if (target.value) state.drafts[page.digests[index]] = target.value;
  state.typing = page.digests[index];
  view.asked = null;
  storeAndDraw();
  revealSuggestions(index);
});

// Caps Lock makes no difference. In another alphabet, a letter counts by its place on the keyboard.
function keyOf({ key = "", code }) {
  const isOtherAlphabet = /^\p{L}$/u.test(key) && !/^[a-z]$/i.test(key);
  return (isOtherAlphabet ? code.replace("Key", "") : key).toLowerCase();
}

// A new class takes a second Enter, or a click on its button.
function onEnter(index, reading) {
  if (reading.label !== undefined) choose(index, reading.label);
  else if (reading.isOpen || !reading.isNew) say(adviceOn(index, reading));
  else if (view.asked === index) choose(index, typedOn(page.digests[index]));
  else {
    view.asked = index;
    draw();
    revealSuggestions(index);
  }
}

function onKeyInField(index, key) {
  const reading = readingOn(index);
  if (key === "enter" && reading) onEnter(index, reading);
  else {
    delete state.drafts[page.digests[index]];
    storeAndDraw();
    select(index);
  }
}

function stepThroughSuggestions(event, offset) {
  const stops = [...cards[indexOf(event.target)].querySelectorAll("input, .suggestions button")];
  stops[stops.indexOf(event.target) + offset]?.focus();
  event.preventDefault();
}

function onKeyForCard(key) {
  if (view.current === null) {
    say("No image is chosen. Click one, or press \u2190.");
    return;
  }
  if (!inView(view.current)) {
    say(`Image ${view.current + 1} was out of view, so the key did nothing.`);
    goTo(view.current);
    return;
  }
  const button = cards[view.current].querySelector(`[data-key="${key}"]`);
  if (key === "n") cards[view.current].querySelector("input").focus();
  else if (button) press(view.current, button);
}

// The key that is down and has had its effect. Its repeats do nothing, and an `n` types no text.
let spentKey = null;

document.addEventListener("keydown", (event) => {
  const key = keyOf(event);
  if (event.repeat && key === spentKey) {
    event.preventDefault();
    return;
  }
  spentKey = null;
  if (event.altKey || event.isComposing) return;
  if (event.target.matches("input, .suggestions button") && (key === "arrowdown" || key === "arrowup")) {
    stepThroughSuggestions(event, key === "arrowdown" ? 1 : -1);
    return;
  }
  if (event.target.matches("input")) {
    if (key !== "enter" && key !== "escape") return;
    spentKey = key;
    onKeyInField(indexOf(event.target), key);
    return;
  }
  if (key === "arrowright" || key === "arrowleft") {
    event.preventDefault();
    step(key === "arrowright" ? 1 : -1);
    return;
  }
  const isCommand = event.ctrlKey || event.metaKey;
  const isOurs = isCommand ? /^[sz]$/.test(key) && !event.shiftKey : /^[1-9ukxnasz]$/.test(key);
  if (!isOurs || event.repeat) return;
  event.preventDefault();
  spentKey = key;
  if (key === "z") undo();
  else if (key === "s") save();
  else onKeyForCard(key);
});

// The start.

for (const button of document.querySelectorAll("[data-class], [data-keep]")) {
  buttonLabels.set(button, page.classes[button.dataset.class ?? button.dataset.keep]);
}
for (const button of document.querySelectorAll("[data-unknown]")) buttonLabels.set(button, page.unknown);

addEventListener("scroll", followScrolling);
// The same page in another tab.
addEventListener("storage", () => {
  load();
  draw();
});
history.scrollRestoration = "manual";
load();
storeAndDraw();
// After a reload in the middle of a word, the rest of it must go to the field, and not be taken for keys.
const typing = onPage.get(state.typing);
if (typing !== undefined && state.drafts[state.typing]) {
  goTo(typing);
  cards[typing].querySelector("input").focus();
} else if (!isOpen(0) || state.history.length) goTo(whereToResume());
else select(whereToResume());
