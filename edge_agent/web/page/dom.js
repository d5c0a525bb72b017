/** Finds, makes and updates elements. Strings always stay text. */

/**
 * Return the element that a selector matches, which index.html is known to have.
 * @param {string} selector
 */
export function find(selector) {
  return findAs(HTMLElement, selector);
}

/**
 * Return the element that a selector matches, as one of a given type.
 * @template {HTMLElement} T
 * @param {new () => T} type
 * @param {string} selector
 */
export function findAs(type, selector) {
  const found = document.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`the page has no ${selector}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function make(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * Set an element's text only if it differs, so that a screen reader does not repeat it.
 * @param {HTMLElement} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Make these an element's children. Those that it has already stay in place, and so keep the focus and any open picker.
 * @param {HTMLElement} parent
 * @param {HTMLElement[]} children
 */
export function setChildren(parent, children) {
  /** @type {Set<Element>} */
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

/** @param {Blob} blob @param {string} alt */
export function imageOf(blob, alt) {
  const image = make("img", { alt, src: URL.createObjectURL(blob) });
  for (const event of ["load", "error"]) image.addEventListener(event, () => URL.revokeObjectURL(image.src));
  return image;
}

/**
 * Call `act` with the files that the person picks in any file input inside an element.
 * @param {HTMLElement} within
 * @param {(files: File[]) => void} act
 */
export function onFiles(within, act) {
  within.addEventListener("change", ({ target }) => {
    if (!(target instanceof HTMLInputElement) || !target.files?.length) return;
    const files = [...target.files];
    target.value = ""; // or picking the same file again would do nothing
    act(files);
  });
}
