// Decides what the graph shows: a tree of items, and the edges between the items that are not open.
// An item is a node, a scope of nodes that share a path or a PyTorch module, or a port for a model input or output.

const NEAR_STEPS = 3;
const MAX_NEAR = 40;

/** The nodes within a few edges of `centre`, upstream and downstream, in running order. */
export function neighbourhood(nodes, centre, isShown) {
  const readers = nodes.map(() => []);
  for (const node of nodes) for (const source of node.sources) readers[source].push(node.at);
  const found = new Set([centre]);
  for (const next of [(node) => node.sources, (node) => readers[node.at]]) {
    let [front, room] = [[centre], MAX_NEAR];
    for (let step = 0; step < NEAR_STEPS; step++) {
      const reached = new Set(front.flatMap(next).map((at) => nodes[at]));
      front = [...reached].filter((node) => isShown(node) && !found.has(node)).slice(0, room);
      room -= front.length;
      for (const node of front) found.add(node);
    }
  }
  return [...found].sort((a, b) => a.at - b.at);
}

/**
 * For each node, the scopes of its module: "blocks.1" and "blocks.1.attn". Null for a node without one.
 * A module that the run enters again gets a new scope, "relu (2)", so that the graph keeps flowing downward.
 */
function modulePaths(nodes) {
  const visits = new Map();
  let open = [];
  return nodes.map(({ name, module, isData }) => {
    if (module === null || name.includes("/")) return null;
    const paths = [];
    for (const part of module.split(/\.(?!\d+(?:\.|$))/).filter(Boolean)) {
      const path = paths.length ? `${paths.at(-1)}.${part}` : part;
      const numbered = (visit) => (visit > 1 ? `${path} (${visit})` : path);
      if (isData && !open.includes(numbered(visits.get(path)))) visits.set(path, (visits.get(path) ?? 0) + 1);
      paths.push(numbered(visits.get(path)));
    }
    if (isData) open = paths;
    return paths;
  });
}

/**
 * For each node, the paths of the scopes around it, outermost first.
 * Exporters leave some nodes without a path. Those join the scopes that both of their neighbours in the run are in.
 */
export function scopePaths(nodes) {
  const modules = modulePaths(nodes);
  const ofCaller = new Map(nodes.map(({ name }, at) => [name, modules[at]]));
  const named = nodes.map(({ name, isData }, at) => {
    if (modules[at]) return { isKnown: true, isData, paths: modules[at] };
    const parts = name.split("/").filter(Boolean).slice(0, -1);
    const paths = parts.map((_, depth) => parts.slice(0, depth + 1).join("/"));
    return { isKnown: name.includes("/"), isData, paths: [...(ofCaller.get(parts[0]) ?? []), ...paths] };
  });
  const latest = (entries) => {
    let paths = [];
    return entries.map((entry) => (paths = entry.isKnown && entry.isData ? entry.paths : paths));
  };
  const [before, after] = [latest(named), latest([...named].reverse()).reverse()];
  return named.map(({ isKnown, paths }, at) =>
    isKnown ? paths : before[at].filter((path) => after[at].includes(path)),
  );
}

/** For each node, the first shown node that depends on it, through any number of hidden ones. */
function firstDependants(all, itemOfNode) {
  const first = all.map(() => Infinity);
  for (const { at, sources } of [...all].reverse()) {
    for (const source of sources) first[source] = Math.min(first[source], itemOfNode.has(at) ? at : first[at]);
  }
  return first;
}

function scopeTree(nodes, pathsOf) {
  const root = { kind: "scope", path: "", children: [], nodes: [] };
  const scopes = new Map();
  for (const node of nodes) {
    let parent = root;
    for (const path of pathsOf(node)) {
      if (!scopes.has(path)) {
        scopes.set(path, { kind: "scope", path, children: [], nodes: [] });
        parent.children.push(scopes.get(path));
      }
      parent = scopes.get(path);
      parent.nodes.push(node);
    }
    parent.children.push({ kind: "node", node, nodes: [node] });
  }
  return root;
}

/** `pathsOf(node)` gives a node's scopes, and `isOpen(path)` says which are unfolded. */
export function visibleGraph({ run, nodes: all }, nodes, pathsOf, isOpen) {
  const root = scopeTree(nodes, pathsOf);
  const itemOfNode = new Map(); // for each node's position, the item that shows it
  const fed = new Set(run.inputs.flatMap((input) => input.nodes).filter((at) => all[at].isData));
  for (const { at, sources, isData, isExit } of all)
    if ((isData || isExit) && sources.some((source) => fed.has(source))) fed.add(at);

  function expand(scope) {
    scope.isOpen = true;
    scope.children = scope.children.map((child) => {
      let collapsed = null; // the innermost scope with one child
      while (child.children?.length === 1) [collapsed, child] = [child, child.children[0]];
      const isWholeModule = collapsed && child.node?.module && !child.node.name.includes("/");
      const path = child.path ?? (isWholeModule ? collapsed.path : child.node.name.replace(/^\//, ""));
      const isInside = scope.path && ["/", "."].some((separator) => path.startsWith(scope.path + separator));
      child.label = isInside ? path.slice(scope.path.length + 1) : path;
      child.parent = scope;
      child.isConstant = !child.nodes.some(({ at }) => fed.has(at)); // made from constants and shapes alone
      if (child.children && isOpen(child.path)) expand(child);
      else for (const node of child.nodes) itemOfNode.set(node.at, child);
      return child;
    });
  }
  expand(root);

  const edges = [];
  const connect = (from, to) => {
    if (!from || !to || from === to || (from.targets ??= new Set()).has(to)) return;
    from.targets.add(to);
    edges.push({ from, to });
  };
  for (const node of nodes) for (const source of node.sources) connect(itemOfNode.get(source), itemOfNode.get(node.at));
  for (const [ports, role] of [
    [run.inputs, "input"],
    [run.outputs, "output"],
  ]) {
    for (const { tensor, result, nodes: ends } of ports) {
      if (nodes.length && !ends.some((at) => itemOfNode.has(at))) continue;
      const port = { kind: "port", role, label: tensor, result, ends, nodes: [], parent: root };
      root.children[role === "input" ? "unshift" : "push"](port);
      for (const at of ends) connect(...(role === "input" ? [port, itemOfNode.get(at)] : [itemOfNode.get(at), port]));
    }
  }
  // A node that is read only for its shape has no edge. An anchor keeps it just above its first dependant.
  const dependants = firstDependants(all, itemOfNode);
  const anchors = nodes
    .map(({ at }) => ({ from: itemOfNode.get(at), to: itemOfNode.get(dependants[at]) }))
    .filter(({ from, to }) => to && from !== to && !from.targets);
  return { root, edges, anchors, itemOfNode };
}
