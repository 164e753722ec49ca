// Applies live updates, and handles navigation, forms and keyboard shortcuts. The server renders every view.

import { morphElement } from "./morph.js";
import { readAnswers } from "./questions.js";

const SUCCESS_TOAST_MILLISECONDS = 4000;
const ERROR_TOAST_MILLISECONDS = 15000;
const SCROLL_END_TOLERANCE_PIXELS = 8;
const ROW_OFFSET_BY_KEY = { j: 1, k: -1 };

const rootElement = document.documentElement;
const mainElement = document.getElementById("main");
const connectionIndicator = document.getElementById("connection");
const toast = document.getElementById("toast");

let eventSource;
let toastTimer;
let isRefreshing = false;
let isRefreshPending = false;

function showToast(message, isError) {
  toast.textContent = message;
  toast.className = isError ? "failed" : "";
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isError ? ERROR_TOAST_MILLISECONDS : SUCCESS_TOAST_MILLISECONDS);
}

function setConnectionState(state) {
  connectionIndicator.textContent = state;
  connectionIndicator.className = state;
}

function isScrolledToEnd() {
  return scrollY > 0 && innerHeight + scrollY >= rootElement.scrollHeight - SCROLL_END_TOLERANCE_PIXELS;
}

/** Fetches the current URL and morphs the page into the response. */
async function fetchAndRenderPage() {
  const requestedUrl = location.href;
  const response = await fetch(requestedUrl);
  const body = await response.text();
  if (!response.ok) {
    showToast(body, true);
    return;
  }
  const newDocument = new DOMParser().parseFromString(body, "text/html");
  const newSliderValue = newDocument.getElementById("event-slider")?.getAttribute("value");
  const autoScrollElement = isScrolledToEnd() ? mainElement.querySelector("[data-auto-scroll]") : null;
  const previousStreamUrl = mainElement.dataset.streamUrl;
  morphElement(mainElement, newDocument.getElementById("main"));
  document.title = newDocument.title;
  // If the URL has changed, the user is still moving the slider.
  if (newSliderValue && requestedUrl === location.href) document.getElementById("event-slider").value = newSliderValue;
  if (autoScrollElement?.isConnected) scrollTo(0, rootElement.scrollHeight);
  if (previousStreamUrl !== mainElement.dataset.streamUrl) connectEventStream();
}

/** Sends one request at a time, so that a burst of changes costs one extra request and responses stay in order. */
async function refreshPage() {
  isRefreshPending = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (isRefreshPending) {
    isRefreshPending = false;
    await fetchAndRenderPage().catch(() => setConnectionState("reconnecting"));
  }
  isRefreshing = false;
}

/** Subscribes to updates. A hidden tab disconnects, because browsers limit the connections to each server. */
function connectEventStream() {
  eventSource?.close();
  if (document.hidden) return;
  eventSource = new EventSource(mainElement.dataset.streamUrl);
  eventSource.onerror = () => setConnectionState("reconnecting");
  eventSource.onmessage = () => {
    setConnectionState("live");
    refreshPage();
  };
}

function handleLinkClick(event) {
  const link = event.target.closest("a[href]:not([target], .skip-link)");
  if (!link || event.metaKey || event.ctrlKey || event.shiftKey) return;
  event.preventDefault();
  if (!link.closest(".tabs, .task-list")) scrollTo(0, 0);
  history.pushState(null, "", link.href);
  refreshPage();
}

/** Copies the value of a `data-query` input into that URL parameter. Its maximum value removes the parameter. */
function handleQueryInput({ target }) {
  const parameterName = target.dataset.query;
  if (!parameterName) return;
  const url = new URL(location);
  url.searchParams.delete("page");
  if (target.value === target.max) url.searchParams.delete(parameterName);
  else url.searchParams.set(parameterName, target.value);
  history.replaceState(null, "", url);
  refreshPage();
}

async function handleFormSubmit(event) {
  event.preventDefault();
  const form = event.target;
  if (form.ariaBusy) return;
  const fields = [...new FormData(form, event.submitter)].filter(([name, value]) => value && !name.startsWith("option"));
  const body = JSON.stringify({ ...Object.fromEntries(fields), answers: readAnswers(form) });
  form.ariaBusy = "true";
  try {
    const response = await fetch(form.action, { method: "POST", body });
    showToast(await response.text(), !response.ok);
    if (response.ok && form.popover) {
      form.reset();
      form.hidePopover();
    }
  } catch {
    showToast("The server is unreachable. Restart it with: shipfold ui", true);
  }
  form.ariaBusy = null;
  refreshPage();
}

/** Fetches a gate's output when its section is opened, because the output can be large. */
async function loadGateOutput({ target }) {
  if (!target.open || !target.dataset.blob) return;
  const outputElement = target.querySelector("pre");
  const response = await fetch(target.dataset.blob);
  outputElement.textContent = await response.text();
  outputElement.scrollTop = outputElement.scrollHeight;
}

function findAdjacentRow(offset) {
  const rows = [...mainElement.querySelectorAll("[data-row], summary")];
  return rows[Math.max(0, rows.indexOf(document.activeElement) + offset)];
}

function findShortcutTarget(key) {
  return [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === key);
}

function handleShortcut(event) {
  const hasModifier = event.metaKey || event.ctrlKey || event.altKey;
  if (hasModifier || event.target.matches("textarea, input:not([type=range])")) return;
  const rowOffset = ROW_OFFSET_BY_KEY[event.key];
  const target = rowOffset ? findAdjacentRow(rowOffset) : findShortcutTarget(event.key);
  if (!target) return;
  event.preventDefault();
  target.focus();
  if (!rowOffset && !target.matches("input")) target.click();
}

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const currentTheme = localStorage.theme || systemTheme;
  localStorage.theme = currentTheme === "dark" ? "light" : "dark";
  rootElement.style.colorScheme = localStorage.theme;
}

rootElement.style.colorScheme = localStorage.theme ?? "";
document.getElementById("theme").addEventListener("click", toggleTheme);
document.addEventListener("click", handleLinkClick);
document.addEventListener("input", handleQueryInput);
document.addEventListener("submit", handleFormSubmit);
document.addEventListener("toggle", loadGateOutput, { capture: true }); // The toggle event does not bubble.
document.addEventListener("keydown", handleShortcut);
document.addEventListener("visibilitychange", connectEventStream);
addEventListener("popstate", refreshPage);
connectEventStream();
