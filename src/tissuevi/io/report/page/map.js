// The map. Leaflet pans and zooms one canvas, which is painted anew when the view comes to rest.

const byId = (id) => document.getElementById(id);
const NONE = 255;
const GREY = "#d3d3d3";

async function unpack(text, Type) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Type(await new Response(stream).arrayBuffer());
}

const [xs, ys] = await Promise.all([data.x, data.y].map((text) => unpack(text, Uint16Array)));
const codes = await unpack(data.codes, Int16Array);
const switches = all("#legend input[type=checkbox]");
const boundsOf = ({ box }) => L.latLngBounds([-box[1], box[0]], [-box[3], box[2]]);
const asText = (text) => Object.assign(document.createElement("span"), { textContent: text });
const map = L.map("map", { crs: L.CRS.Simple, minZoom: -10, zoomSnap: 0, attributionControl: false });
map.setMaxZoom(Math.log2(80 / data.spacing));
const canvas = document.createElement("canvas");
const overlay = L.svgOverlay(canvas, boundsOf(data.sections[0]), { pane: "markerPane" }).addTo(map);
const scenery = L.layerGroup().addTo(map);
const hover = L.tooltip({ className: "hover", direction: "right", offset: [10, 0] });
let [first, last] = [0, xs.length];
let layer, values;

const valueOf = (byte) => layer.stored[0] + (byte / (NONE - 1)) * (layer.stored[1] - layer.stored[0]);
const rounded = (value) => Number(value.toPrecision(3)).toLocaleString("en");

function colorOf(byte) {
  const [low, high] = layer.colors;
  const share = Math.min(Math.max((valueOf(byte) - low) / (high - low), 0), 1);
  return byte === NONE ? GREY : data.palettes[layer.palette][Math.round(share * (NONE - 1))];
}

function paint() {
  const view = map.getBounds().pad(0.25);
  const [left, top] = [view.getWest(), -view.getNorth()];
  const zoom = 2 ** map.getZoom() * devicePixelRatio;
  const width = (canvas.width = Math.ceil((view.getEast() - left) * zoom));
  const height = (canvas.height = Math.ceil((-view.getSouth() - top) * zoom));
  const size = data.spacing * zoom;
  const colors = layer
    ? Array.from({ length: NONE + 1 }, (_, byte) => colorOf(byte))
    : [GREY, ...data.domains.map(({ color }) => color)];
  const isShown = [true, ...switches.map(({ checked }) => checked)];
  const context = canvas.getContext("2d");

  // Small spots are too many to draw one by one, so their pixels are set directly.
  const image = (size < 6 || data.squares) && context.createImageData(width, height);
  const pixels = image && new Uint32Array(image.data.buffer);
  const words = colors.map((hex) => parseInt(`ff${hex.match(/\w\w/g).reverse().join("")}`, 16));
  const half = Math.max(size, 1) / 2 + 0.02;
  for (let spot = first; spot < last; spot++) {
    const x = (xs[spot] - left) * zoom;
    const y = (ys[spot] - top) * zoom;
    if (x < -half || y < -half || x > width + half || y > height + half) continue;
    if (!isShown[codes[spot] + 1]) continue;
    const color = layer ? values[spot] : codes[spot] + 1;
    if (pixels) {
      const from = Math.max(Math.round(x - half), 0);
      const to = Math.min(Math.round(x + half), width);
      for (let row = Math.max(Math.round(y - half), 0); row < Math.round(y + half); row++) {
        for (let column = from; column < to; column++) pixels[row * width + column] = words[color];
      }
    } else {
      context.fillStyle = colors[color];
      context.beginPath();
      context.arc(x, y, half, 0, 2 * Math.PI);
      context.fill();
    }
  }
  if (image) context.putImageData(image, 0, 0);
  overlay.setBounds(view);
  byId("map").dataset.paints = Number(byId("map").dataset.paints ?? 0) + 1;
}

function describeSpotAt({ latlng, originalEvent }) {
  let nearest = -1;
  let least = Math.max(0.75 * data.spacing, 3 / 2 ** map.getZoom()) ** 2;
  const [x, y] = [latlng.lng, -latlng.lat];
  for (let spot = first; spot < last && !originalEvent.buttons; spot++) {
    const distance = (xs[spot] - x) ** 2 + (ys[spot] - y) ** 2;
    if (distance < least) [nearest, least] = [spot, distance];
  }
  if (nearest < 0) return hover.remove();
  const lines = [data.sections.find(({ spots }) => nearest < spots[1]).name];
  if (switches.length) lines.push(codes[nearest] < 0 ? "No label" : `Domain ${nameOf(codes[nearest])}`);
  if (layer && values[nearest] !== NONE) {
    const atLeast = layer.clipped && values[nearest] === NONE - 1 ? "≥ " : "";
    lines.push(`${layer.unit}: ${atLeast}${rounded(valueOf(values[nearest]))}`);
  }
  hover.setLatLng(latlng).setContent(asText(lines.filter(Boolean).join("\n"))).addTo(map);
}

function showSection() {
  const shown = byId("section").value ? [data.sections[byId("section").value]] : data.sections;
  [first, last] = [shown[0].spots[0], shown.at(-1).spots[1]];
  scenery.clearLayers();
  for (const section of shown) {
    const bounds = boundsOf(section);
    if (section.image) L.imageOverlay(section.image, bounds).addTo(scenery);
    if (shown.length > 1 && shown.length <= 150) {
      const label = L.tooltip({ permanent: true, direction: "top", className: "section-name", offset: [0, 7] });
      label.setLatLng([bounds.getNorth(), bounds.getCenter().lng]).setContent(asText(section.name)).addTo(scenery);
    }
  }
  const whole = shown.map(boundsOf).reduce((joined, each) => joined.extend(each));
  map.fitBounds(whole, { animate: false, padding: [8, shown.length > 1 ? 22 : 8] });
}

async function showLayer() {
  const chosen = data.layers[byId("layer").value];
  const unpacked = chosen && (await unpack(chosen.values, Uint8Array));
  if (chosen !== data.layers[byId("layer").value]) return;
  [layer, values] = [chosen, unpacked];
  byId("scale").hidden = !layer;
  if (layer) {
    byId("ramp").style.background = `linear-gradient(to right, ${data.palettes[layer.palette]})`;
    [byId("low").textContent, byId("high").textContent] = layer.colors.map(rounded);
    byId("unit").textContent = layer.unit;
  }
  paint();
}

const fade = () => overlay.setOpacity(byId("opacity").value);
byId("opacity").value = data.sections.some(({ image }) => image) ? 0.65 : 1;
byId("opacity").addEventListener("input", fade);
for (const [id, show] of Object.entries({ section: showSection, layer: showLayer })) {
  byId(id).addEventListener("change", show);
  for (const button of all(`[data-${id}]`)) {
    button.addEventListener("click", () => {
      byId(id).value = button.dataset[id];
      show();
      byId("viewer").scrollIntoView({ block: "end" });
    });
  }
}
for (const each of switches) each.addEventListener("change", paint);
byId("toggle")?.addEventListener("click", () => {
  const showAll = switches.some(({ checked }) => !checked);
  for (const each of switches) each.checked = showAll;
  paint();
});
showSection();
fade();
map.on({ moveend: paint, mousemove: describeSpotAt, mouseout: () => hover.remove() });
if (!data.domains.length) byId("layer").value = Math.max(data.layers.findIndex(({ group }) => group === "module"), 0);
await showLayer();
