// Follows the dashboard's own links without loading the page again. Streamlit reruns on a change of history.

function go(address, event) {
  const url = new URL(address, location.href);
  if (event.ctrlKey || event.metaKey || event.shiftKey) return void window.open(url);
  if (url.pathname !== location.pathname) document.querySelector("[data-testid=stMain]")?.scrollTo(0, 0);
  history.pushState({}, "", url);
  window.dispatchEvent(new PopStateEvent("popstate"));
}

function onClick(event) {
  const target = event.target.closest?.(".rs :is(a[href], [data-href], .fold > button)");
  if (!target) return;
  if (target.tagName === "BUTTON") return void target.parentElement.toggleAttribute("data-unfolded");
  if (target.tagName !== "A" && !getSelection().isCollapsed) return; // Somebody is selecting the text of a row.
  event.preventDefault();
  go(target.getAttribute("href") ?? target.dataset.href, event);
}

// A chart's points carry their addresses. Streamlit's own selection events are lost whenever the chart gains a point.
function onPointClick({ points, event }) {
  const away = (point) => Math.abs(point.yaxis.l2p(point.y) - (event.pointerY ?? 0));
  const nearest = points.filter((point) => point.customdata).sort((a, b) => away(a) - away(b))[0];
  if (nearest) go(nearest.customdata, event);
}

function listenToChart(event) {
  const chart = event.target.closest?.(".js-plotly-plot");
  chart?.removeListener?.("plotly_click", onPointClick);
  chart?.on?.("plotly_click", onPointClick);
}

export default function () {
  document.addEventListener("click", onClick); // Adding the same listener again does nothing.
  document.addEventListener("pointerdown", listenToChart, true);
}
