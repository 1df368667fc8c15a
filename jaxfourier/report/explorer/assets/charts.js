// The kinds of chart that the views share. Plotly does all the drawing.

// Colour-blind readers can tell these apart.
const BLUE = "#0072B2", ORANGE = "#D55E00", GREEN = "#009E73", PINK = "#CC79A7", GREY = "#8a9096";
const MOST_CLASS_LABELS = 25, FEW_PERIODS = 12;

/** Plotly reads tags in any text, so a user's text must be escaped for it. */
function plain(text, most = 60) {
  const letters = [...text.replaceAll("\n", "↵")];
  const cut = letters.length > most ? `${letters.slice(0, most).join("")}…` : letters.join("");
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

const axis = (title, more) => ({
  title: { text: title, standoff: 8 }, ticklabelstandoff: 3, automargin: true,
  zeroline: false, exponentformat: "none", gridcolor: "#eceef0", ...more,
});

/** Draw a chart, or hide its figure if `describe`, which returns its traces and layout, is missing. */
function draw(id, describe) {
  element(id).closest("figure").hidden = !describe;
  if (!describe) return;
  const [traces, layout] = describe();
  const common = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1b1b1b" },
    margin: { l: 44, r: 12, t: 30, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverdistance: 40,
    hoverlabel: { bgcolor: "#fff", font: { color: "#1b1b1b" } },
    // On a touch screen, dragging must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  Plotly.react(id, traces, { ...common, ...layout }, {
    responsive: true,
    displaylogo: false,
    typesetMath: false,
    showTips: false,
    modeBarButtons: [["toImage", "autoScale2d"]],
  });
}

const line = (name, x, y, color, more) => ({
  name, x, y, type: "scatter", mode: "lines", line: { color, width: 1.5 }, hoverinfo: "skip", ...more,
});

const upright = (x, color) => ({
  type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color, width: 1.5, dash: "dash" },
});

const level = y => ({
  type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: GREY, width: 1, dash: "dot" },
});

/** A spectrum's components, without the constant. They are evenly spaced, and labelled by period. */
function periodsOf(size) {
  const x = range(1, Math.floor(size / 2) + 1);
  const tickvals = x.length <= FEW_PERIODS ? x : [1, ...range(1, 6).map(h => Math.floor(h * size / 10))];
  const ticktext = tickvals.map(k => `${+(size / k).toPrecision(3)}`);
  const margin = 0.5 + x.length / 100;
  const xaxis = axis("Period", { tickvals, ticktext, range: [1 - margin, x.length + margin] });
  return { x, names: x.map(k => periodName(size, k)), xaxis };
}

/** One value for each period, as bars. */
function periodBars(size, values, title, { color = BLUE, format = ".3g", ...yaxis } = {}) {
  const { x, names, xaxis } = periodsOf(size);
  const bars = {
    type: "bar", x, y: values.slice(1), customdata: names, marker: { color },
    hovertemplate: `Period %{customdata}<br>${title} %{y:${format}}<extra></extra>`,
  };
  return [[bars], { xaxis, yaxis: axis(title, yaxis), bargap: x.length > 50 ? 0 : 0.2 }];
}

function spectrumChart(curve, yaxis) {
  const { x, names, xaxis } = periodsOf(curve.size);
  const explained = k => (curve.explained ? `<br>The answer explains ${percent(curve.explained[k])}` : "");
  const hover = {
    customdata: x.map((k, i) => [names[i], curve.baseline[k], explained(k)]),
    hoverinfo: "all",
    hovertemplate: "Period %{customdata[0]}<br>Magnitude %{y:.3g}<br>Baseline %{customdata[1]:.3g}" +
      "%{customdata[2]}<extra></extra>",
  };
  const peaks = curve.features.map(k => curve.magnitude[k]);
  const mode = x.length > FEW_PERIODS ? "lines" : "lines+markers";
  const traces = [
    line("Baseline", x, curve.baseline.slice(1), GREY, { mode, fill: "tozeroy", fillcolor: "#d5d9dd" }),
    line("Magnitude", x, curve.magnitude.slice(1), BLUE, { mode, ...hover }),
    line("Stands out", curve.features, peaks, ORANGE, { mode: "markers", marker: { size: 6, color: ORANGE } }),
  ];
  return [traces, { xaxis, yaxis: axis("Magnitude", { rangemode: "tozero", ...yaxis }) }];
}

function answerAxis(model, more) {
  if (!model.classes) return axis("Number", more);
  const step = Math.ceil(model.classes.length / MOST_CLASS_LABELS);
  const tickvals = range(0, model.classes.length).filter(index => index % step === 0);
  return axis("Class", { tickvals, ticktext: tickvals.map(index => plain(model.classes[index], 12)), ...more });
}

/** A line over the possible answers, which names each of them on hover. */
function answerLine(model, name, values, color) {
  const x = range(0, values.length);
  return line(name, x, values, color, {
    customdata: x.map(index => plain(answerName(model, index))),
    hoverinfo: "all",
    hovertemplate: `${name} at %{customdata}: %{y:.2f}<extra></extra>`,
  });
}

function logitLayout(model, example, yaxis) {
  const right = { ...upright(example.answer, GREEN), name: "Right answer", showlegend: true, layer: "below" };
  const shapes = example.answer === null ? [] : [right];
  return { xaxis: answerAxis(model), yaxis: axis("Logit", yaxis), shapes, showlegend: true };
}

const colorbar = { thickness: 10, outlinewidth: 0, xpad: 6 };

/** One value for each pair of operands. */
function planeChart({ first, step }, z, title, colors = { colorscale: "Viridis" }) {
  const map = {
    type: "heatmap", z, x0: first, dx: step, y0: first, dy: step, colorbar, hoverongaps: false, ...colors,
    hovertemplate: `a = %{y}, b = %{x}<br>${title} %{z:.3g}<extra></extra>`,
  };
  const square = { showgrid: false, constrain: "domain" };
  return [[map], { xaxis: axis("b", square), yaxis: axis("a", { ...square, scaleanchor: "x" }) }];
}
