// ComfyUI's front end: what OneDiff's nodes say, their button Measure, and their names in the search.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NOT_RUN = "Run the workflow to see what this node does.";
const NOT_USED = "Not used in the last run: its output was not needed, or ComfyUI reused an earlier result.";
const MEASURE_TIP =
  "Does this node's work with and without OneDiff, and compares the times. " +
  "It takes about as long as three runs, and saves no picture.";
// The search reads only a node's name and title, and in older front ends only their first 30 letters.
// On the canvas the titles stay short.
const SEARCH_TITLES = {
  OneDiff: "Compile, speed up, faster (OneDiff)",
  VaeSpeedup: "Compile, speed up, faster (VAE Speedup)",
};
const STYLE = `
.onediff-status { font-size: 12px; line-height: 1.35; color: var(--input-text, #ddd); overflow: hidden auto; }
.onediff-status > div { contain: inline-size; display: grid; gap: 4px; padding: 0 2px; }
.onediff-status p { margin: 0; overflow-wrap: anywhere; }
.onediff-status p + p, .onediff-status.is-idle p { opacity: 0.8; }
.onediff-status:not(.is-idle) p:first-of-type { font-weight: 600; }
.onediff-status progress { width: 100%; height: 8px; }
.onediff-status button {
  font: inherit; color: inherit; cursor: pointer; padding: 3px; border-radius: 6px;
  background: var(--comfy-input-bg, #222); border: 1px solid var(--border-color, #666);
}`;
const WIDGET_MARGINS = 22;

// Node ids repeat from workflow to workflow, and copies share a workflow's id too. So a run belongs to its tab.
const tabsOfRuns = new Map(); // by prompt id, until the run has begun
const latestRuns = new WeakMap(); // by tab
const unclaimedRuns = new Map(); // by prompt id: a run can begin before the server has answered the request for it
const panels = new WeakMap(); // by node
let presentRun;

const activeTab = () => app.extensionManager.workflow.activeWorkflow;
const rootGraph = () => app.rootGraph ?? app.graph;
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Each node with the id that it has in a run, which inside a subgraph is a path. */
function* nodesIn(graph, prefix = "") {
  for (const node of graph?.nodes ?? []) {
    yield [`${prefix}${node.id}`, node];
    if (node.isSubgraphNode?.()) yield* nodesIn(node.subgraph, `${prefix}${node.id}:`);
  }
}

class Panel {
  constructor(node, canMeasure) {
    this.node = node;
    this.content = element("div");
    this.root = element("div", { className: "onediff-status" });
    this.root.append(this.content);
    this.buttons = canMeasure ? [element("button", { textContent: "Measure the speed-up", title: MEASURE_TIP })] : [];
    this.buttons[0]?.addEventListener("click", () => measure(node).catch((error) => this.show({ text: why(error) })));
    this.height = 60;
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => this.height + WIDGET_MARGINS };
    node.addDOMWidget("onediff_status", "onediff_status", this.root, options).serialize = false;
    new ResizeObserver(() => this.fit()).observe(this.content);
    this.show({ text: NOT_RUN, idle: true });
  }

  show({ text, busy, progress, idle }) {
    const lines = text.split("\n").map((line) => element("p", { textContent: line }));
    const bar = busy ? [element("progress", progress == null ? {} : { value: progress })] : [];
    this.root.classList.toggle("is-idle", Boolean(idle));
    this.content.replaceChildren(...this.buttons, ...lines, ...bar);
  }

  /** A node that is drawn on the canvas does not grow with its text by itself. */
  fit() {
    this.height = this.content.offsetHeight || this.height;
    const [width, height] = this.node.size;
    const needed = this.node.computeSize()[1];
    if (!LiteGraph.vueNodesMode && needed > height) this.node.setSize([width, needed]);
    this.node.setDirtyCanvas(true, true);
  }
}

function showAll() {
  const run = latestRuns.get(activeTab());
  const messages = new Map(); // by panel, since the instances of a subgraph share its nodes
  for (const [id, node] of nodesIn(rootGraph())) {
    if (panels.has(node)) messages.set(panels.get(node), run?.messages.get(id) ?? messages.get(panels.get(node)));
  }
  const silence = { text: run ? (run.ending ?? "Waiting…") : NOT_RUN, idle: true };
  for (const [panel, message] of messages) panel.show(message ?? silence);
}

function claim(id) {
  if (!tabsOfRuns.has(id) || !unclaimedRuns.has(id)) return;
  latestRuns.set(tabsOfRuns.get(id), unclaimedRuns.get(id));
  tabsOfRuns.delete(id);
  unclaimedRuns.delete(id);
  showAll();
}

function followRuns() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...given) {
    const tab = activeTab();
    const reply = await queuePrompt.apply(this, given);
    if (tab) tabsOfRuns.set(reply.prompt_id, tab);
    claim(reply.prompt_id);
    return reply;
  };
  api.addEventListener("execution_start", ({ detail }) => {
    presentRun = { id: detail.prompt_id, messages: new Map() };
    unclaimedRuns.set(presentRun.id, presentRun);
    claim(presentRun.id);
  });
  const on = (event, change) =>
    api.addEventListener(event, ({ detail }) => {
      if (detail.prompt_id !== presentRun?.id) return;
      change(presentRun, detail);
      showAll();
    });
  on("onediff.status", (run, message) => run.messages.set(message.node, message));
  on("execution_success", (run) => (run.ending = NOT_USED));
  on("execution_error", (run) => (run.ending = "Stopped by an error."));
  on("execution_interrupted", (run) => {
    run.ending = "Cancelled.";
    run.messages.clear();
  });
}

/** Runs the workflow only as far as the nodes that use this one's output, so nothing is saved. */
async function measure(node) {
  const { output, workflow } = await app.graphToPrompt();
  const ids = [...nodesIn(rootGraph())].filter(([id, each]) => each === node && id in output).map(([id]) => id);
  const results = resultsAfter(ids, output);
  if (!results.length) throw new Error("connect this node first, and do not bypass it");
  const needed = {};
  const add = (id) => {
    if (id in needed || !(id in output)) return;
    needed[id] = output[id];
    sourcesOf(output[id]).forEach(add);
  };
  results.forEach((source, number) => {
    add(source[0]);
    needed[`onediff-measure-${number}`] = { class_type: "PreviewAny", inputs: { source } };
  });
  for (const id of ids.filter((each) => each in needed)) needed[id].inputs.measure = String(Date.now());
  await api.queuePrompt(0, { output: needed, workflow });
}

const sourcesOf = (entry) => Object.values(entry.inputs).filter(Array.isArray).map(([id]) => String(id));

/** The first latents or images on each path from these nodes, as links. */
function resultsAfter(ids, prompt) {
  const reached = new Set(ids);
  const results = new Map();
  for (const source of reached) {
    for (const [id, entry] of Object.entries(prompt).filter(([, each]) => sourcesOf(each).includes(source))) {
      const types = LiteGraph.registered_node_types[entry.class_type]?.nodeData?.output ?? [];
      const slot = types.findIndex((type) => type === "LATENT" || type === "IMAGE");
      if (slot < 0) reached.add(id);
      else results.set(id, [id, slot]);
    }
  }
  return [...results.values()];
}

function why(error) {
  const refused = error.response ? "ComfyUI refused the workflow. Press Run to see why" : error.message;
  return `Nothing was measured: ${refused}.`;
}

app.registerExtension({
  name: "OneDiff",
  setup() {
    document.head.append(element("style", { textContent: STYLE }));
    followRuns();
  },
  beforeRegisterVueAppNodeDefs(definitions) {
    definitions.forEach((each, at) => {
      if (each.name in SEARCH_TITLES) definitions[at] = { ...each, display_name: SEARCH_TITLES[each.name] };
    });
  },
  nodeCreated(node) {
    const { name, category = "", input, output = [] } = node.constructor.nodeData ?? {};
    if (name in SEARCH_TITLES && node.title === SEARCH_TITLES[name]) node.title = node.constructor.title;
    if (category.startsWith("OneDiff") && input.hidden?.node && !output.some((type) => /booster/i.test(type))) {
      panels.set(node, new Panel(node, "measure" in input.hidden));
      node.setSize([Math.max(node.size[0], 320), node.computeSize()[1]]);
    }
  },
  // The tab becomes the active one only after its graph is loaded.
  afterConfigureGraph: () => void setTimeout(showAll),
});
