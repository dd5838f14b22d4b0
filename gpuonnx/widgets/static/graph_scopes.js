// Decides what the graph shows: a tree of items, and the edges between the items that are not open.
// An item is a node, a scope of nodes whose names share a path, or a port for a model input or output.

const NEAR_STEPS = 3;
const MOST_NEAR = 40;

/** The nodes within a few edges of `centre`, upstream and downstream, in running order. */
export function neighbourhood(nodes, centre, isShown) {
  const readers = nodes.map(() => []);
  for (const node of nodes) for (const source of node.sources) readers[source].push(node.at);
  const found = new Set([centre]);
  for (const next of [(node) => node.sources, (node) => readers[node.at]]) {
    let [front, room] = [[centre], MOST_NEAR];
    for (let step = 0; step < NEAR_STEPS; step++) {
      const reached = new Set(front.flatMap(next).map((at) => nodes[at]));
      front = [...reached].filter((node) => isShown(node) && !found.has(node)).slice(0, room);
      room -= front.length;
      for (const node of front) found.add(node);
    }
  }
  return [...found].sort((a, b) => a.at - b.at);
}

/** The paths of the scopes around a node, outermost first. */
export function scopePaths(node) {
  const parts = node.name.split("/").filter(Boolean).slice(0, -1);
  return parts.map((_, depth) => parts.slice(0, depth + 1).join("/"));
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

/** `isOpen(path)` says which scopes are unfolded. Without it, scopes are ignored. */
export function visibleGraph(run, nodes, isOpen) {
  const root = scopeTree(nodes, isOpen ? scopePaths : () => []);
  const holders = new Map(); // for each node's position, the item that stands for it

  function settle(scope) {
    scope.isOpen = true;
    scope.children = scope.children.map((child) => {
      while (child.children?.length === 1) [child] = child.children; // a box around one thing says nothing
      const path = child.path ?? child.node.name.replace(/^\//, "");
      child.label = scope.path && path.startsWith(`${scope.path}/`) ? path.slice(scope.path.length + 1) : path;
      child.parent = scope;
      if (child.children && isOpen(child.path)) settle(child);
      else for (const node of child.nodes) holders.set(node.at, child);
      return child;
    });
  }
  settle(root);

  const edges = [];
  const connect = (from, to) => {
    if (!from || !to || from === to || (from.targets ??= new Set()).has(to)) return;
    from.targets.add(to);
    edges.push({ from, to });
  };
  for (const node of nodes) for (const source of node.sources) connect(holders.get(source), holders.get(node.at));
  for (const [ports, role] of [[run.inputs, "input"], [run.outputs, "output"]]) {
    for (const { tensor, result, nodes: ends } of ports) {
      if (nodes.length && !ends.some((at) => holders.has(at))) continue;
      const port = { kind: "port", role, label: tensor, result, ends, nodes: [], parent: root };
      root.children[role === "input" ? "unshift" : "push"](port);
      for (const at of ends) connect(...(role === "input" ? [port, holders.get(at)] : [holders.get(at), port]));
    }
  }
  return { root, edges, holders };
}
