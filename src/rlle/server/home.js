"use strict";

const REASONS = JSON.parse(document.getElementById("reasons").textContent);
const AT_ONCE = 4;
const RETRIES = 10;
// The server itself allows an upload 60 seconds.
const SCORE_SECONDS = 90;
const INFO_SECONDS = 10;
const POLL_SECONDS = 3;
const SHOWN_CLASSES = 8;
// Beside the largest part of the novelty, a part is a reason from this share of the calibration images on.
const UNUSUAL = 0.9;
const HEAT_COLOUR = [230, 30, 30];
const HEAT_OPACITY = 0.75;
// Behind a proxy, this page may be at /prefix as well as at /prefix/.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

const cards = document.getElementById("cards");
const waiting = [];
let running = 0;
let info = null;
let infoRequests = 0;
const classCounts = new Map(); // By the models' ids.

function listed(names) {
  const rest = names.length - SHOWN_CLASSES;
  return names.slice(0, SHOWN_CLASSES).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

function percent(share) {
  return `${Math.floor(100 * share + 1e-9)}%`;
}

function capitalised(text) {
  return text[0].toUpperCase() + text.slice(1);
}

function showNotice(text) {
  const notice = document.getElementById("notice");
  if (notice.textContent !== text) notice.textContent = text; // A screen reader would say it again.
  notice.hidden = !text;
}

function storageOf(keep) {
  if (!keep) return "The server saves no images.";
  const count = (folder) => `${folder.images} of at most ${folder.limit}`;
  const unknown = keep.error ? "It can't save unknown images now" : "It saves unknown images";
  const isFull = keep.doubtful.images >= keep.doubtful.limit;
  const doubtful = isFull ? "It saves no more nearly unknown ones" : "It saves nearly unknown ones, which may be ok";
  return `The server keeps images for review. ${unknown} (${count(keep)}). ${doubtful} (${count(keep.doubtful)}).`;
}

function showAuthor(card) {
  const author = card.querySelector(".author");
  const isEarlier = info !== null && card.dataset.model !== info.id;
  author.textContent = `Model ${card.dataset.model}${isEarlier ? ", which no longer answers" : ""}`;
  author.classList.toggle("earlier", isEarlier);
}

function showInfo() {
  document.getElementById("model").textContent = `Model ${info.id} knows ${listed(info.classes)}.`;
  document.getElementById("storage").textContent = storageOf(info.keep);
  const error = info.reload?.error;
  const refusal = error && `The earlier model still answers, because the new file can't be used. ${error}`;
  showNotice([refusal, info.keep?.error].filter(Boolean).join("\n"));
  cards.querySelectorAll("[data-model]").forEach(showAuthor);
}

async function loadInfo() {
  const request = (infoRequests += 1);
  const fresh = await fetch(BASE + "info", { cache: "no-store", signal: AbortSignal.timeout(1000 * INFO_SECONDS) })
    .then((answer) => (answer.ok ? answer.json() : null))
    .catch(() => null);
  if (fresh) classCounts.set(fresh.id, fresh.classes.length);
  if (request < infoRequests) return; // A later answer is on its way.
  info = fresh ?? info;
  if (fresh) showInfo();
  else showNotice("The server does not answer.");
}

async function followInfo() {
  if (!document.hidden || !info) await loadInfo();
  setTimeout(followInfo, 1000 * POLL_SECONDS);
}

function meaningOf(row, hasOneClass) {
  if (row.verdict === "ok") {
    return hasOneClass ? "It looks like the training images." : "It looks familiar, and one class fits it.";
  }
  if (row.verdict === "unknown") {
    const guess = hasOneClass ? "" : ` The nearest class is ${row.label}, but don't rely on that.`;
    return `It is unlike the training images.${guess}`;
  }
  if (row.verdict === "ambiguous") {
    return row.label_set?.length > 1
      ? `It looks familiar, but several classes fit it: ${listed(row.label_set)}.`
      : "It looks familiar, but the model is not sure enough of its class.";
  }
  return "This model is not calibrated, so it gives no verdicts.";
}

function listItem(sentence, aside) {
  const item = document.createElement("li");
  const quiet = document.createElement("span");
  quiet.textContent = aside;
  item.append(sentence, " ", quiet);
  return item;
}

function reasonsOf(row) {
  if (!row.verdict) return [];
  if (row.verdict !== "unknown") {
    return [listItem("", `Stranger than ${percent(1 - row.p_value)} of familiar images, which is within the usual.`)];
  }
  return row.explanation.parts
    .filter((part, rank) => rank === 0 || part.exceeds >= UNUSUAL)
    .map((part) => listItem(REASONS[part.name], `More so than ${percent(part.exceeds)} of familiar images.`));
}

function showHeat(card, heat) {
  const canvas = card.querySelector("canvas");
  canvas.width = heat[0].length;
  canvas.height = heat.length;
  const pixels = heat.flat().flatMap((value) => [...HEAT_COLOUR, 255 * HEAT_OPACITY * value]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), canvas.width), 0, 0);
  canvas.hidden = false;
  card.querySelector("figcaption").hidden = false;
}

function showVerdict(card, verdict, meaning) {
  card.dataset.verdict = verdict;
  card.querySelector(".verdict").textContent = verdict;
  card.querySelector(".meaning").textContent = meaning;
}

function showError(card, text) {
  showVerdict(card, "error", capitalised(text).replace(/\.?$/, "."));
}

function showPicture(card, picture) {
  const image = card.querySelector("img");
  image.onload = () => card.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  image.src = picture;
  image.hidden = false;
}

function showRow(card, row, model) {
  card.dataset.model = model;
  showAuthor(card);
  if (row.error) {
    showError(card, row.error);
    return;
  }
  const hasOneClass = classCounts.get(model) === 1;
  showVerdict(card, row.verdict ?? "no verdict", meaningOf(row, hasOneClass));
  if (!hasOneClass && row.verdict !== "unknown") {
    card.querySelector(".label").textContent = `${row.label}, ${percent(row.confidence)} sure`;
  }
  card.querySelector("ul").append(...reasonsOf(row));
  if (!row.picture) return;
  showPicture(card, row.picture);
  if (row.explanation.heat) showHeat(card, row.explanation.heat);
}

// A TIFF has a row for each page.
function showRows(card, file, rows, model) {
  const pages = rows.map((row, page) => {
    const pageCard = newCard(rows.length > 1 ? `${file.name}, page ${page + 1} of ${rows.length}` : file.name);
    showRow(pageCard, row, model);
    return pageCard;
  });
  card.replaceWith(...pages);
}

async function send(file) {
  const signal = AbortSignal.timeout(1000 * SCORE_SECONDS);
  for (let attempt = 0; ; attempt += 1) {
    const answer = await fetch(BASE + "score?explain=true&picture=true", { method: "POST", body: file, signal });
    if (answer.status !== 503 || attempt === RETRIES) return [answer, await answer.text()];
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

// A proxy's refusal is not JSON.
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

async function score(card, file) {
  if (info && file.size > info.limits.max_body * 2 ** 20) {
    showError(card, `The file is over the server's limit of ${info.limits.max_body} MiB.`);
    return;
  }
  let answer, text;
  try {
    [answer, text] = await send(file);
  } catch (error) {
    const isLate = ["TimeoutError", "AbortError"].includes(error.name);
    if (isLate) showError(card, `The server did not answer within ${SCORE_SECONDS} seconds. Try again.`);
    else showError(card, "It could not be sent. The server does not answer, or this is no file.");
    return;
  }
  const content = parsed(text);
  if (!answer.ok || !Array.isArray(content)) {
    showError(card, content?.detail ?? `The server answered with status ${answer.status}.`);
    return;
  }
  const model = answer.headers.get("X-Model-Id") ?? info?.id;
  if (model !== info?.id) await loadInfo();
  showRows(card, file, content, model);
}

function showSummary() {
  const counts = new Map();
  for (const card of cards.children) {
    const verdict = card.dataset.verdict ?? "waiting";
    counts.set(verdict, (counts.get(verdict) ?? 0) + 1);
  }
  const summary = document.getElementById("summary");
  summary.hidden = !counts.size;
  summary.querySelector("output").textContent = [...counts].map(([name, count]) => `${count}\u00a0${name}`).join(", ");
}

function sendWaiting() {
  showSummary();
  while (waiting.length && running < AT_ONCE) {
    running += 1;
    score(...waiting.shift()).finally(() => {
      running -= 1;
      if (!running && !waiting.length) loadInfo();
      sendWaiting();
    });
  }
}

function newCard(name) {
  const card = document.getElementById("card").content.firstElementChild.cloneNode(true);
  card.querySelector(".name").textContent = name;
  return card;
}

function add(files) {
  const added = [...files].map((file) => [newCard(file.name), file]);
  cards.prepend(...added.map(([card]) => card));
  waiting.push(...added);
  sendWaiting();
}

document.getElementById("files").addEventListener("change", (event) => {
  add(event.target.files);
  event.target.value = ""; // So that the same file can be chosen again.
});
document.getElementById("clear").addEventListener("click", () => {
  cards.replaceChildren();
  waiting.length = 0;
  showSummary();
});
document.addEventListener("paste", (event) => add(event.clipboardData.files));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  add(event.dataTransfer.files);
});
for (const link of document.querySelectorAll("nav a")) link.href = BASE + link.getAttribute("href");
followInfo();
