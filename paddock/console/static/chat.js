// Sends a chat's forms and shows its replies in place. The message box is never replaced.
import { load, post, refresh } from "./console.js";

const main = document.querySelector("main");
const box = document.querySelector("#message");
const refusal = document.querySelector("#refusal");
const SECONDS_AFTER_ERROR = 3;
let latest = 0; // An answer to any earlier request is out of date.
let sending = null; // the message in flight: "" for other forms, and null if there is none
let pollFailed = false;
let timer;

// The draft outlives a reload, and a visit to another page.
const draftKey = () => `draft ${main.dataset.url}`;
const saveDraft = () => sessionStorage.setItem(draftKey(), [sending, box.value].filter(Boolean).join(" "));

// Puts text that was not sent before whatever has been typed since, and leaves the caret in place.
function giveBack(text) {
  if (!text || box.value.startsWith(text)) return;
  const addition = box.value ? `${text} ` : text;
  const caret = box.selectionStart + addition.length;
  box.setRangeText(addition, 0, 0);
  box.setSelectionRange(caret, caret);
}

function copyFields(page, name) {
  const fresh = page.querySelector(`[name="${name}"]`);
  if (fresh) document.getElementsByName(name).forEach((field) => (field.value = fresh.value));
}

function showTurn() {
  const verdict = document.querySelector("#turn [autofocus]");
  const isIdle = document.activeElement === document.body || (document.activeElement === box && !box.value);
  if (isIdle) (verdict && !box.value ? verdict : box).focus({ preventScroll: true });
  document.querySelector("#turn").scrollIntoView({ block: "nearest" });
}

// Updates the page from the chat's, and returns true. From any other page, it shows only the error.
function show({ page, response }) {
  const { url, step, wait } = page.querySelector("main").dataset;
  if (new URL(response.url).pathname === "/sign-in") {
    location.assign(`/sign-in?${new URLSearchParams({ next: main.dataset.url })}`);
    return false;
  }
  if (!url || response.status === 404) {
    refusal.textContent = page.querySelector("#missing, main .empty p")?.textContent;
    return false;
  }
  const hasMoved = step !== main.dataset.step;
  sessionStorage.removeItem(draftKey());
  Object.assign(main.dataset, { url, step, wait });
  saveDraft();
  if (url !== location.pathname + location.search && hasMoved) history.replaceState(null, "", url);
  refresh(page);
  copyFields(page, "csrf");
  copyFields(page, "origin");
  if (hasMoved) showTurn();
  return true;
}

function schedule(seconds = main.dataset.wait) {
  clearTimeout(timer);
  if (seconds) timer = setTimeout(poll, 1000 * seconds);
}

async function poll() {
  if (sending !== null) return;
  const request = ++latest;
  const result = await load(main.dataset.url);
  if (request !== latest) return;
  if (pollFailed) refusal.textContent = "";
  pollFailed = !(result && show(result));
  if (result?.response.status !== 404) schedule(pollFailed ? SECONDS_AFTER_ERROR : undefined);
}

main.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("[data-in-place]")) return;
  event.preventDefault();
  if (sending !== null) return;
  const message = form.contains(box) ? box.value : "";
  latest++;
  sending = message;
  form.ariaBusy = "true";
  const posted = post(form, event.submitter);
  if (message) box.value = "";
  const result = await posted;
  form.ariaBusy = null;
  pollFailed = false;
  if (result && show(result)) {
    refusal.replaceChildren(...result.page.querySelector("#refusal").childNodes);
    giveBack(result.page.querySelector("#message").value);
  } else {
    giveBack(message);
  }
  if (document.activeElement === document.body) box.focus({ preventScroll: true });
  sending = null;
  saveDraft();
  schedule();
});

// The verdict takes the focus for its shortcuts. Any other letter belongs in the message.
document.addEventListener("keydown", (event) => {
  const isText = /^[^\s1-4]$/u.test(event.key) && !event.ctrlKey && !event.metaKey;
  if (isText && event.target.matches(".verdict")) box.focus({ preventScroll: true });
});

box.addEventListener("input", saveDraft);
if (box.value === box.defaultValue) box.value = sessionStorage.getItem(draftKey()) ?? box.value;
// Another tab may have moved the chat on, and Back may show a page from the browser's cache.
document.addEventListener("visibilitychange", () => document.hidden || poll());
if (!location.hash) showTurn();
schedule();
