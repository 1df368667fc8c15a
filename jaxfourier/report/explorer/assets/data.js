// Reads the data that page.py has put into the page, and fills the controls.

const element = id => document.getElementById(id);
const range = (start, end) => Array.from({ length: end - start }, (_, i) => start + i);
const largest = values => values.reduce((a, b) => Math.max(a, b), -Infinity);
const percent = share => `${+(100 * share).toFixed(share > 0.999 ? 2 : 1)}%`;
const count = number => number.toLocaleString("en");

const SITES = {
  mlp: "MLP",
  attn: "Attention",
  embedding: "Embedding",
  spaced_embedding: "Embedding, after a space",
};

/** Parse one model. This waits until it is chosen, so that a page of many models opens quickly. */
function readModel(index) {
  return JSON.parse(element(`model-${index}`).textContent, (_, value) => {
    if (value?.float32 === undefined) return value;
    const text = atob(value.float32);
    const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
    return nested(new Float32Array(bytes.buffer), value.shape);
  });
}

function nested(flat, [length, ...inner]) {
  if (!inner.length) return Array.from(flat);
  const size = flat.length / length;
  return range(0, length).map(i => nested(flat.subarray(i * size, (i + 1) * size), inner));
}

/** Give a menu these labels. It keeps its choice if that label is among them. */
function fill(id, labels, fallback = 0) {
  const menu = element(id);
  const kept = labels.indexOf(menu.selectedOptions[0]?.textContent);
  menu.replaceChildren(...labels.map(label => new Option(label)));
  menu.selectedIndex = kept < 0 ? fallback : kept;
  menu.closest("label").hidden = !labels.length;
}

const chosen = id => element(id).selectedIndex;

/** Set an element's text. Users' prompts and names reach the page only as text, never as HTML. */
function say(id, ...sentences) {
  element(id).textContent = sentences.filter(Boolean).join(" ");
}

function fillExamples(id, model) {
  const shortened = letters => (letters.length > 200 ? [...letters.slice(0, 80), " … ", ...letters.slice(-80)] : letters);
  fill(id, model.examples.map(example => shortened([...example.prompt]).join("")));
}

/** The name of an answer: the number itself, or the user's class. */
const answerName = (model, index) => (model.classes ? `“${model.classes[index]}”` : `${index}`);

/** A period, with enough digits to tell it from its neighbours. */
const periodName = (size, k) => `${+(size / k).toPrecision(String(size).length + 1)}`;

function listOf(names, most) {
  const shown = names.slice(0, most);
  if (names.length > most) shown.push(`${names.length - most} more`);
  return new Intl.ListFormat("en-GB").format(shown);
}

function describeFeatures(curve) {
  const short = curve.features.filter(k => k >= curve.first_high_component);
  const long = curve.features.length - short.length;
  const names = short.map(k => periodName(curve.size, k));
  if (!curve.features.length) return "No period stands out.";
  return [
    short.length ? `Periods that stand out, largest first: ${listOf(names, 8)}.` : "",
    long ? `Of the ${curve.first_high_component - 1} long periods, ${long} stand${long > 1 ? "" : "s"} out.` : "",
  ].join(" ").trim();
}

function planeName({ kind, first, step, side }) {
  const last = first + step * (side - 1);
  return {
    every: `All from ${first} to ${last}`,
    spaced: `${first} to ${last}, in steps of ${step}`,
    digits: `${first} to ${last} at this place, other digits 0`,
    given: step > 1 ? `The problems, averaged in cells of ${step}` : "The problems",
  }[kind];
}
