const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const number = (value) => value.toLocaleString("en");

// Strings become text nodes here, and nothing on the page is ever parsed as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
const quiet = (tag, text) => element(tag, { className: "quiet" }, text);
const count = (value) => element("span", { className: "count" }, number(value));
const picture = (src, alt) => src && element("img", { src, alt });
const panel = (title, about, ...content) =>
  element("div", { className: "panel" }, element("h3", {}, title), quiet("p", about), ...content);

function bars(rows) {
  const most = Math.max(1, ...rows.map(([, value]) => value));
  const cells = rows.flatMap(([label, value]) => {
    const bar = element("i", {});
    bar.style.width = value ? `max(2px, ${(100 * value) / most}%)` : "0";
    return [element("span", {}, label), bar, quiet("span", number(value))];
  });
  return element("div", { className: "bars" }, ...cells);
}

// Whole numbers stop one short of the next bin's edge.
function histogram(bins, unit, whole) {
  return bars(bins.map(([from, value], at) => {
    if (at === bins.length - 1) return [`${from}${unit}+`, value];
    const [nextEdge] = bins[at + 1];
    const to = whole ? nextEdge - 1 : nextEdge;
    return [to === from ? `${from}${unit}` : `${from}–${to}${unit}`, value];
  }));
}

function card(sample) {
  const facts = [sample.score === undefined ? "" : `cosine ${sample.score.toFixed(3)}`, sample.label, sample.bucket];
  const caption = sample.captions.length ? element("p", {}, sample.captions.join("\n")) : quiet("p", "no caption");
  const below = [caption, quiet("div", facts.filter(Boolean).join(" · ")), quiet("div", sample.source)];
  const references = element("div", { className: "references" }, ...sample.references.map((one) => picture(one, "a reference")));
  return element("figure", {}, picture(sample.image, ""), references, element("figcaption", {}, ...below));
}

function fill(section, figures) {
  find(section).hidden = !figures.length;
  find(`${section} .grid`).append(...figures);
}

const rejected = data.rejects.reduce((sum, one) => sum + one.count, 0);
const aspect = (name) => name.split("x").reduce((width, height) => width / height);
const buckets = Object.entries(data.buckets).sort(([a], [b]) => aspect(a) - aspect(b));
document.title = find("#name").textContent = data.name;
find("#about").textContent =
  `From ${Object.entries(data.sources).map(([name, kind]) => `${name} (${kind})`).join(", ")}. ` +
  `Fields: ${data.fields.join(", ")}.`;
const counted = (value, noun) => [value === 1 ? noun : `${noun}s`, value];
const counts = [
  counted(data.samples, "sample"),
  counted(data.shards, "shard"),
  ["stored", data.size],
  counted(buckets.length, "bucket"),
  ["rejected", rejected],
];
for (const [label, value] of counts) {
  find("#counts").append(element("div", {}, quiet("dt", label), element("dd", {}, number(value))));
}
find("#sampled").hidden = data.read === data.samples;
find("#sampled").textContent =
  `This page is drawn from a random sample: sizes and crops from ${number(data.measured)} samples, and captions ` +
  `from ${number(data.read)}. The counts, buckets and rejects are those of the whole dataset.`;

find("#charts").append(
  panel("Buckets", "samples by width × height", bars(buckets.map(([name, value]) => [name.replace("x", " × "), value]))),
  panel("Source size", "short side in pixels", histogram(data.sourceSize, "", true)),
  panel("Crop loss", "share of the image cut away", histogram(data.cropLoss, "%", false)),
  panel("Caption length", "words in the first caption", histogram(data.captionLength, "", true)),
);
if (rejected) {
  find("#findings").append(panel("Rejects", "open a reason to see examples", ...data.rejects.map((one) =>
    element("details", {}, element("summary", {}, count(one.count), one.reason), element("ul", {},
      ...one.examples.map(([path, detail]) => element("li", {}, `${path} `, quiet("span", detail))))))));
}
if (Object.keys(data.notes).length) {
  find("#findings").append(panel("Notes", "counted during the build",
    ...Object.entries(data.notes).map(([note, value]) => element("div", {}, count(value), note))));
}

fill("#agreement", data.leastAgreeing.map(card));
fill("#latents", data.latents.map((pair) => element("figure", {}, picture(pair.image, "stored"),
  picture(pair.decoded, "decoded"), element("figcaption", {}, quiet("div", pair.source)))));
const figures = data.cards.map(card);
fill("#samples", figures);

const sizes = [...new Set(data.cards.map((sample) => sample.bucket))].sort((a, b) => aspect(a) - aspect(b));
find("#bucket").append(...sizes.map((size) => element("option", { value: size }, size)));

function filter() {
  const words = find("#search").value.toLowerCase().split(/\s+/);
  const bucket = find("#bucket").value;
  data.cards.forEach((sample, at) => {
    const text = [...sample.captions, sample.source, sample.label].join("\n").toLowerCase();
    const inBucket = bucket === "" || bucket === sample.bucket;
    const hasWords = words.every((word) => text.includes(word));
    figures[at].hidden = !(inBucket && hasWords);
  });
  const shown = figures.filter((figure) => !figure.hidden).length;
  find("#shown").textContent = `${number(shown)} of ${number(figures.length)} shown` +
    (figures.length < data.samples ? `, drawn from ${number(data.samples)}` : "");
}
find("#search").addEventListener("input", filter);
find("#bucket").addEventListener("input", filter);
filter();
