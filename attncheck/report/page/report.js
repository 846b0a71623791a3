
// Filters and the table of results. A result is an index into the columns of `data`.

const PAGE_SIZE = 25;
const PICTURES_AT_ONCE = 12; // the others are drawn as they come into view
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const form = byId("filters");
const isFault = data.statuses.map((status) => data.faults.includes(status));
const urgency = data.statuses.map((status, code) => (isFault[code] ? 3 : { known: 2, fixed: 2, pass: 1 }[status] ?? 0));
const view = { matching: [], page: 0, sort: "status" };
const orders = {};

function ordered(sort) {
  const keys = sort === "status" ? data.status.map((code) => urgency[code]) : data[sort].map((value) => value ?? -1);
  return keys.map((_, index) => index).sort((a, b) => keys[b] - keys[a]);
}

// `kv_len=64` must not find kv_len=640, nor `dim=64` v_dim=64.
function textTest(word) {
  const inCase = data.cases.map((id) => (/=./.test(word) ? `,${id},`.includes(`,${word},`) : id.includes(word)));
  const inReason = data.reasons.map((reason) => reason.toLowerCase().includes(word.toLowerCase()));
  return (index) => inCase[data.case[index]] || inReason[data.reason[index]];
}

function tests() {
  const { backend, check, feature, status, text } = Object.fromEntries(new FormData(form));
  const found = text.split(/[\s,]+/).filter(Boolean).map(textTest);
  const code = data.statuses.indexOf(status);
  if (backend) found.push((index) => data.backend[index] === +backend);
  if (check) found.push((index) => data.check[index] === +check);
  if (feature) found.push((index) => data.caseColumns[data.case[index]].includes(+feature));
  if (status) found.push((index) => (status === "fault" ? isFault[data.status[index]] : data.status[index] === code));
  return found;
}

function applyFilters() {
  const wanted = tests();
  orders[view.sort] ??= ordered(view.sort);
  view.matching = orders[view.sort].filter((index) => wanted.every((test) => test(index)));
  byId("matching").value = `${view.matching.length.toLocaleString("en")} of ${data.status.length.toLocaleString("en")} results`;

  const findings = new Set(view.matching.map((index) => data.finding[index]));
  const cards = all(".finding");
  cards.forEach((card, index) => (card.hidden = !findings.has(index)));
  if (cards.length) byId("no-findings").hidden = cards.some((card) => !card.hidden);
  const backend = form.elements.backend.value;
  for (const row of all("tr[data-backend]")) row.hidden = backend !== "" && row.dataset.backend !== backend;
  for (const button of all("[data-sort]")) button.classList.toggle("sorted", button.dataset.sort === view.sort);
  if (backend && data.curves.some((curve) => curve.backend === data.backends[backend])) {
    byId("curve-backend").value = data.backends[backend];
    showCurves();
  }
  showPage(0);
}

const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const figure = (value) => (value === null ? "" : value < 1e6 ? value.toLocaleString("en") : value.toExponential(1));

function resultRow(index) {
  const status = data.statuses[data.status[index]];
  const id = data.cases[data.case[index]];
  const details = html("td", {}, html("div", { class: "id" }, id), html("div", { class: "aside" }, data.reasons[data.reason[index]]));
  const row = html("tr", {},
    html("td", {}, html("span", { class: `badge ${status}` }, status)),
    html("td", { class: "name" }, data.backends[data.backend[index]]),
    html("td", {}, data.checks[data.check[index]]),
    details,
    html("td", { class: "number" }, figure(data.sigmas[index])),
    html("td", { class: "number" }, figure(data.ratio[index])),
  );
  const command = `attncheck repro ${shellWord(id)} ${data.rerun[data.backend[index]][data.check[index]]}`;
  const copy = html("button", { type: "button", class: "copy" }, "Copy");
  const isCase = data.caseColumns[data.case[index]].length > 0;
  if (isCase) row.addEventListener("click", () => details.append(html("div", { class: "command" }, html("code", {}, command), copy)), { once: true });
  return row;
}

function showPage(page) {
  const pages = Math.max(1, Math.ceil(view.matching.length / PAGE_SIZE));
  view.page = page;
  byId("rows").replaceChildren(...view.matching.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map(resultRow));
  byId("page").value = `Page ${page + 1} of ${pages.toLocaleString("en")}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page + 1 >= pages;
}

function offer(select, names) {
  const chosen = select.value;
  select.replaceChildren(...[...new Set(names)].map((name) => new Option(name, name, false, name === chosen)));
}

function showCurves() {
  const own = data.curves.filter((curve) => curve.backend === byId("curve-backend").value);
  offer(byId("curve-dtype"), own.map((curve) => curve.dtype));
  byId("curves").replaceChildren(...own.filter((curve) => curve.dtype === byId("curve-dtype").value).map(drawCurve));
}

function filterBy(values) {
  for (const name of ["backend", "check", "feature", "status", "text"]) form.elements[name].value = values[name] ?? "";
  applyFilters();
}

function filterByCell(button) {
  const [kind, name] = data.columns[button.dataset.column] ?? [];
  const column = kind === "check" ? { check: data.checks.indexOf(name) } : { feature: button.dataset.column };
  filterBy({ backend: button.closest("tr").sectionRowIndex, ...column });
  byId("filtered").scrollIntoView({ behavior: "smooth" });
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // Without the clipboard, as on a page served over plain HTTP, the command is left selected.
  await navigator.clipboard?.writeText(code.textContent);
  button.textContent = navigator.clipboard ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function switchTheme() {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

function sortBy(button) {
  view.sort = button.dataset.sort;
  applyFilters();
}

const CLICKS = {
  ".matrix button": filterByCell,
  ".copy": copyCommand,
  "[data-sort]": sortBy,
  "[type=reset]": () => filterBy({}),
  "#previous": () => showPage(view.page - 1),
  "#next": () => showPage(view.page + 1),
  "#theme": switchTheme,
};

function start() {
  const { backend, check, feature, status } = form.elements;
  data.backends.forEach((name, index) => backend.add(new Option(name, index)));
  data.checks.forEach((name, index) => check.add(new Option(name, index)));
  data.columns.forEach(([kind, name], index) => kind !== "check" && feature.add(new Option(name, index)));
  data.statuses.forEach((name) => status.add(new Option(name)));
  form.addEventListener("input", applyFilters);
  form.addEventListener("submit", (event) => event.preventDefault());
  document.addEventListener("click", ({ target }) => {
    for (const [selector, act] of Object.entries(CLICKS)) if (target.matches(selector)) act(target);
  });

  offer(byId("curve-backend"), data.curves.map((curve) => curve.backend));
  const failing = data.curves.find((curve) => curve.points.some((point) => point.failing));
  if (failing) byId("curve-backend").value = failing.backend;
  byId("accuracy").addEventListener("change", showCurves);
  byId("accuracy").hidden = !data.curves.length;
  showCurves();

  const watcher = new IntersectionObserver((seen) => {
    for (const { target } of seen.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      target.querySelectorAll(".picture:empty").forEach(drawPicture);
    }
  }, { rootMargin: "600px" });
  all(".picture").slice(0, PICTURES_AT_ONCE).forEach(drawPicture);
  all(".finding").forEach((card) => watcher.observe(card));
  applyFilters();
}

start();
