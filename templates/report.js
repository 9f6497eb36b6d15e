// Makes a report's tables sortable and searchable, and draws its charts.
const SEARCH_FROM_ROWS = 4;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function enliven(box) {
  const rows = box.querySelectorAll("tbody tr").length;
  if (rows < 2) return;
  const table = new DataTable(box.querySelector("table"), {
    paging: false,
    order: [],
    autoWidth: false,
    layout: {topStart: null, topEnd: null, bottomStart: null, bottomEnd: null},
    language: {zeroRecords: "No row matches."},
  });
  if (rows < SEARCH_FROM_ROWS) return;
  const tools = element("div", {className: "lb-tools"});
  const count = element("span", {textContent: `${rows.toLocaleString("en")} rows`});
  const search = element("input", {type: "search", placeholder: "Search", ariaLabel: "Search this table"});
  search.addEventListener("input", () => {
    const found = table.search(search.value).draw().rows({search: "applied"}).count();
    const part = search.value ? `${found.toLocaleString("en")} of ` : "";
    count.textContent = `${part}${rows.toLocaleString("en")} rows`;
  });
  tools.append(count);
  if (box.style.maxHeight) {
    const whole = element("button", {textContent: "Show all"});
    whole.addEventListener("click", () => {
      whole.textContent = box.classList.toggle("lb-whole") ? "Show fewer" : "Show all";
    });
    tools.append(whole);
  }
  tools.append(search);
  box.before(tools);
}

function draw(box) {
  const {$schema, ...spec} = JSON.parse(box.firstElementChild.textContent);
  return vegaEmbed(box, spec, {mode: "vega-lite", renderer: "svg", actions: false});
}

// A link may lead into a folded part.
function unfoldTarget() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  for (let part = target; part; part = part.parentElement) {
    if (part.tagName === "DETAILS") part.open = true;
  }
  target?.scrollIntoView();
}

addEventListener("hashchange", unfoldTarget);
document.querySelectorAll(".lb-table").forEach(enliven);
await Promise.all([...document.querySelectorAll(".lb-chart")].map(draw));
unfoldTarget();
document.body.dataset.drawn = "yes";
