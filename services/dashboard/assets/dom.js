// Pages describe what they show with `h`, and `patch` changes only what differs, so focus, scrolling
// and open sections outlive an update. A string always becomes a text node, and never markup.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const described = new WeakMap();

/** `h("a.big", {href: "/"}, "text", [more])`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const first = children[0];
  const hasProps = first?.constructor === Object && !("tag" in first);
  const props = hasProps ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, props, children };
}

export function patch(parent, children) {
  const wanted = [children].flat(Infinity).filter((child) => child != null && child !== false);
  let node = parent.firstChild;
  for (const child of wanted) {
    if (!node || !isSame(node, child)) {
      const fresh = create(child);
      node ? node.replaceWith(fresh) : parent.append(fresh);
      node = fresh;
    }
    update(node, child);
    node = node.nextSibling;
  }
  while (node) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

function isSame(node, child) {
  const old = described.get(node);
  return old?.tag === child.tag && old?.props.key === child.props?.key;
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

function update(node, child) {
  if (!child.tag) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  const old = described.get(node)?.props ?? {};
  for (const name of Object.keys({ ...old, ...child.props })) {
    if (old[name] !== child.props[name]) set(node, name, child.props[name]);
  }
  described.set(node, { tag: child.tag, props: child.props });
  const follows = child.props.follow && node.scrollHeight - node.scrollTop - node.clientHeight < 40;
  patch(node, child.children);
  if (follows) node.scrollTop = node.scrollHeight;
}

function set(node, name, value) {
  if (name === "key" || name === "follow") return;
  if (name.startsWith("on")) node[name] = value;
  // The content security policy forbids the attribute, and allows this.
  else if (name === "style") node.style.cssText = value ?? "";
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
