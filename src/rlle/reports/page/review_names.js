// What typed text means. `teach` must read each label as the page shows it, so this follows data/slips.py.

const page = JSON.parse(document.getElementById("state").textContent);
const MISSING = new RegExp(`^(?:${page.patterns.missing})$`, "i");
const NOT_YET_LABELLED = new RegExp(`^(?:${page.patterns.notYetLabelled})$`);
const LIST_OF_SEVERAL = new RegExp(page.patterns.listOfSeveral);

// Pasting brings invisible characters. The last step is what a table's reader does to a guarded formula.
function tidied(text) {
  const visible = text.normalize("NFC").replace(/[\u200b\ufeff\u200e\u200f\u202a-\u202e]/g, "");
  return visible.replace(/[\s\p{Cc}]+/gu, " ").trim().replace(/^'+(?=[-+=@])/, "");
}

// Names that differ only in this are one class to `teach`.
function folded(name) {
  return tidied(name).normalize("NFKC").toUpperCase().toLowerCase().replace(/(?<=[\p{L}\p{N}_])\.0?$/u, "");
}

function sameAs(text, names) {
  if (names.includes(text)) return text;
  const wanted = folded(text);
  return wanted === page.example ? page.unknown : names.find((name) => folded(name) === wanted);
}

// For searching, accents and the marks between words make no difference either.
function wordsOf(name) {
  const plain = name.replace(/(?<=\p{Ll})(?=\p{Lu})/gu, " ").normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return plain.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
}

function squashed(name) {
  return wordsOf(name).join("");
}

// The names in which each typed word starts a word, as `oat mi` does in Oat-Milk.
function startingLike(text, names) {
  const typed = text.split(" ").map(squashed).filter(Boolean);
  const starts = (word, words) => words.some((_, at) => words.slice(at).join("").startsWith(word));
  return typed.length ? names.filter((name) => typed.every((word) => starts(word, wordsOf(name)))) : [];
}

function holding(text, names) {
  return names.filter((name) => (squashed(text) ? squashed(name).includes(squashed(text)) : name.includes(text)));
}

function meansNoLabel(text) {
  return MISSING.test(text) || NOT_YET_LABELLED.test(text.toLowerCase().replace(/\P{L}/gu, ""));
}

function isSeveral(name, names) {
  const parts = (text, separator) => text.split(separator).map((part) => part.trim());
  const isShared = (part) => names.filter((other) => parts(other, "|").includes(part)).length > 1;
  if (name.includes("|") && parts(name, "|").every(isShared)) return true;
  return (/[,;]/.test(name) && parts(name, /[,;]/).every((part) => sameAs(part, names))) || LIST_OF_SEVERAL.test(name);
}

// Why `teach` would drop or refuse this new class, if it would.
function refusalOf(text, newClasses) {
  if (meansNoLabel(text)) return `“${text}” means “no label” to rlle. Choose ${page.unknown}, or leave it unmarked.`;
  if (!page.learnsClasses) return "This model keeps its pretrained layer, so it can't learn a new class.";
  const names = [...page.classes, ...newClasses, text];
  const several = [text, ...newClasses].find((name) => isSeveral(name, names));
  return several && `“${several}” would be several labels to rlle, and an image has one.`;
}

// What the field offers for this text. Enter chooses `label`. `isNew`: it may become a class. `isOpen`: several fit.
function readingOf(text, newClasses) {
  const names = [...page.classes, ...newClasses, page.unknown];
  const starting = startingLike(text, names);
  const matches = starting.length ? starting : holding(text, names);
  const same = sameAs(text, names);
  if (same !== undefined) return { matches: [...new Set([same, ...matches])], label: same };
  const refusal = refusalOf(text, newClasses);
  const whole = starting.filter((name) => squashed(name) === squashed(text));
  const best = whole.length ? whole : starting;
  if (meansNoLabel(text)) return { matches, refusal };
  if (best.length === 1) return { matches, label: best[0], isNew: !refusal };
  return { matches, isNew: !refusal, refusal, isOpen: best.length > 1 };
}
