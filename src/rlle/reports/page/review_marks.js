// The marks, and the file that is made of them. They belong to images, so every page for one model file shares them.

const storageKey = `rlle-marks-${page.key}`;
const onPage = new Map(page.digests.map((digest, index) => [digest, index]));
const MOST_UNDO_STEPS = 1000;

let state = {
  marks: {}, // For each image's digest: its label, and what `markFor` notes beside it.
  drafts: {}, // For each image's digest: the text in its field.
  typing: null, // The digest of the image that was typed on since the last mark.
  added: [], // The new classes, in the order of their keys. One that has gone leaves null, so the others keep theirs.
  history: [], // For each change: the digest, its mark before, and `added` before.
  saved: {}, // Each image's line in the file that was saved last.
  savedOn: null, // The `lessons` of the page that saved it.
  saves: 0,
  page: null, // The `id` of the page that `history` and `saves` are of.
};

// What follows from the state.

function isNewClass(label) {
  return label !== page.unknown && !page.classes.includes(label);
}

function markFor(digest, label) {
  return {
    label: label === page.unknown ? page.example : label,
    isNew: isNewClass(label),
    path: page.paths[onPage.get(digest)],
    model: page.lineage[0],
    classes: page.classesId,
  };
}

function nameIn(mark) {
  return sameAs(mark.label, page.classes) ?? mark.label;
}

// Another model may have taken the file's name. Then a mark holds only on a card, and only if it still means the same.
function whyVoid(digest) {
  const mark = state.marks[digest];
  const name = nameIn(mark);
  if (isNewClass(name) && !mark.isNew) return "that class has gone";
  const meansTheSame = page.classes.includes(name) || mark.classes === page.classesId;
  const holds = page.lineage.includes(mark.model) || (onPage.has(digest) && meansTheSame);
  return holds ? undefined : "it was for another model";
}

function storedLabel(digest) {
  return state.marks[digest] && !whyVoid(digest) ? nameIn(state.marks[digest]) : undefined;
}

function newClasses(apartFrom) {
  const marked = Object.keys(state.marks).filter((digest) => digest !== apartFrom && state.marks[digest].isNew);
  return [...new Set(marked.map(storedLabel))].filter((label) => label !== undefined && isNewClass(label));
}

function typedOn(digest) {
  return onPage.has(digest) ? tidied(state.drafts[digest] ?? "") : "";
}

// The whole name of a class counts without Enter. A new class that no other image has can be spelt anew.
function typedLabel(digest) {
  const typed = typedOn(digest);
  return typed ? sameAs(typed, [...page.classes, page.unknown, ...newClasses(digest)]) : undefined;
}

function labelOf(digest) {
  return typedLabel(digest) ?? storedLabel(digest);
}

function withoutCard() {
  return Object.keys(state.marks).filter((digest) => !onPage.has(digest));
}

function markedImages() {
  return [...page.digests, ...withoutCard()].filter((digest) => labelOf(digest) !== undefined);
}

// A name that is not UTF-8 has lone surrogates, which no file can hold.
function spelt(text) {
  return text.replace(/\p{Cs}/gu, (half) => `\\u${half.charCodeAt(0).toString(16)}`);
}

function cell(text) {
  // With an apostrophe in front, a spreadsheet does not take a name for a formula. rlle takes it off again.
  return `"${spelt(text).replace(/^[-+=@]/, "'$&").replaceAll('"', '""')}"`;
}

function lineOf(digest) {
  const label = labelOf(digest);
  if (label === undefined) return undefined;
  return [page.paths[onPage.get(digest)] ?? state.marks[digest].path, label, digest].map(cell).join(",");
}

function fileText() {
  return [page.header, ...markedImages().map(lineOf), ""].join("\r\n");
}

function isSaved(digest) {
  return state.saved[digest] === lineOf(digest);
}

// A mark that was saved, and then taken back, counts too.
function unsavedImages() {
  return [...new Set([...markedImages(), ...Object.keys(state.saved)])].filter((digest) => !isSaved(digest));
}

// Changes of the state. None of them draws.

function setMark(digest, label) {
  const before = state.marks[digest];
  if (label === undefined ? !before : storedLabel(digest) === label) return;
  state.history = [...state.history, { digest, mark: before, added: state.added }].slice(-MOST_UNDO_STEPS);
  putMark(digest, label === undefined ? undefined : markFor(digest, label));
  renewKeys();
}

function putMark(digest, mark) {
  if (mark) state.marks[digest] = mark;
  else delete state.marks[digest];
}

function renewKeys() {
  const used = newClasses();
  state.added = state.added.map((name) => (used.includes(name) ? name : null));
  for (const name of used.filter((each) => !state.added.includes(each))) {
    const free = state.added.indexOf(null);
    state.added[free < 0 ? state.added.length : free] = name;
  }
}

// Text that names no class stays in its field.
function settleDrafts() {
  for (const digest of Object.keys(state.drafts)) {
    const label = typedLabel(digest);
    if (label === undefined) continue;
    delete state.drafts[digest];
    setMark(digest, label);
  }
}

function noteSaved() {
  state.saved = Object.fromEntries(markedImages().map((digest) => [digest, lineOf(digest)]));
  state.savedOn = page.lessons;
  state.saves += 1;
}

// A saved mark goes once the model has an answer for its image, or it would undo each later correction.
function takeOverFromOtherPage() {
  const taught = new Set(state.savedOn === page.lessons ? [] : page.taught);
  const isTaught = (digest) => taught.has(digest.slice(0, page.taught[0]?.length));
  for (const digest of withoutCard().filter((each) => isTaught(each) && state.saved[each] && isSaved(each))) {
    delete state.marks[digest];
  }
  for (const [digest, mark] of Object.entries(state.marks)) {
    mark.path = page.paths[onPage.get(digest)] ?? mark.path;
    mark.isNew &&= isNewClass(nameIn(mark));
  }
  for (const digest of Object.keys(state.saved)) {
    if (state.marks[digest] ? whyVoid(digest) : !onPage.has(digest)) delete state.saved[digest];
  }
  Object.assign(state, { page: page.id, history: [], saves: 0 });
  renewKeys();
}

function withStorage(action) {
  try {
    action(localStorage);
  } catch {
    document.getElementById("volatile").hidden = false;
  }
}

function load() {
  withStorage((storage) => {
    state = JSON.parse(storage.getItem(storageKey)) ?? state;
  });
  if (state.page !== page.id) takeOverFromOtherPage();
}

function store() {
  withStorage((storage) => storage.setItem(storageKey, JSON.stringify(state)));
}
