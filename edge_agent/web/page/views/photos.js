/** The classes, each with its photos and the pickers that add more. Many classes are found by a search. */

import { find, findAs, imageOf, make, onFiles, setChildren, setText } from "../dom.js";
import { counted } from "../format.js";
import { folded } from "../task.js";
import { attempt, confirmThen } from "./dialogs.js";

/** @import { Controller } from "../controller.js" */
/** @import { OwnData } from "../own_data.js" */
/** @import { Photo } from "../store.js" */

const CLASSES_AT_ONCE = 12;
/** With the button for older photos, these fill two rows. */
const THUMBNAILS_AT_FIRST = 9;
const THUMBNAILS_A_TAP = 50;

/** @param {string} text @param {string} name @param {Record<string, string>} attributes */
function picker(text, name, attributes) {
  const input = make("input", { type: "file", accept: "image/*", "aria-label": name, ...attributes });
  return make("label", { class: "button" }, text, input);
}

class ClassRow {
  #data;
  #count = make("span", { class: "faint" });
  #grid = make("div", { class: "thumbnails" });
  #older = make("button", { type: "button" });
  #limit = THUMBNAILS_AT_FIRST;
  /** @type {Photo[]} */
  #photos = [];
  /** @type {Map<string, HTMLElement>} */
  #thumbnails = new Map();

  /** @param {string} title @param {OwnData} data */
  constructor(title, data) {
    this.#data = data;
    const camera = picker("Camera", `Camera: take a photo for ${title}`, { capture: "environment" });
    const files = picker("Photos", `Photos: choose some for ${title}`, { multiple: "" });
    const head = make("div", { class: "class" }, make("h3", {}, title, this.#count), camera, files);
    this.element = make("li", { "data-class": title }, head, this.#grid);
    onFiles(head, (picked) => attempt(() => data.addPhotos(title, picked)));
    this.#older.addEventListener("click", () => {
      this.#limit += THUMBNAILS_A_TAP;
      this.draw(this.#photos);
    });
  }

  /** @param {Photo[]} photos Oldest first. */
  draw(photos) {
    this.#photos = photos;
    const shown = photos.slice(-this.#limit).reverse();
    this.#thumbnails = new Map(shown.map((each) => [each.id, this.#thumbnails.get(each.id) ?? this.#thumbnail(each)]));
    setText(this.#count, counted(photos.length, "photo"));
    setText(this.#older, `${photos.length - shown.length} more`);
    setChildren(this.#grid, [...this.#thumbnails.values(), ...(photos.length > shown.length ? [this.#older] : [])]);
  }

  /** @param {Photo} photo */
  #thumbnail(photo) {
    const button = make("button", { type: "button" }, imageOf(photo.thumbnail, `View or remove: ${photo.title}`));
    button.addEventListener("click", () => {
      const detail = imageOf(photo.photo, `Your photo of ${photo.title}`);
      confirmThen({ question: "Remove this photo?", detail, yes: "Remove" }, async () => {
        await this.#data.removePhotos([photo]);
        find("#data-title").focus({ preventScroll: true });
      });
    });
    return button;
  }
}

/**
 * Return the classes to list, and how many match in all. A search lists its first matches, the closest first.
 * With no search, every class that has photos is listed, and the first classes fill any places that are left.
 * @param {string[]} titles @param {string} query @param {{has(title: string): boolean}} withPhotos
 */
export function classesToList(titles, query, withPhotos) {
  const wanted = folded(query);
  if (!wanted) {
    const used = titles.filter((title) => withPhotos.has(title));
    const unused = titles.filter((title) => !withPhotos.has(title));
    const listed = new Set([...used, ...unused.slice(0, Math.max(0, CLASSES_AT_ONCE - used.length))]);
    return { listed: titles.filter((title) => listed.has(title)), matches: titles.length };
  }
  const matching = titles.filter((title) => folded(title).includes(wanted));
  matching.sort((first, second) => first.length - second.length);
  return { listed: matching.slice(0, CLASSES_AT_ONCE), matches: matching.length };
}

/** @param {Controller} controller */
export function showPhotos({ data }) {
  const search = findAs(HTMLInputElement, "#search input");
  /** @type {Map<string, ClassRow>} */
  let rows = new Map();

  function draw() {
    const titles = [...data.classes.keys()];
    const hasSearch = titles.length > CLASSES_AT_ONCE;
    /** @type {Map<string, Photo[]>} */
    const photos = new Map(data.photos.map(({ title }) => [title, []]));
    for (const photo of data.photos) photos.get(photo.title)?.push(photo);
    const { listed, matches } = classesToList(titles, hasSearch ? search.value : "", photos);
    rows = new Map(listed.map((title) => [title, rows.get(title) ?? new ClassRow(title, data)]));
    for (const [title, row] of rows) row.draw(photos.get(title) ?? []);
    const elements = [...rows.values()].map(({ element }) => element);
    setChildren(find("#classes"), elements);
    find("#photos").hidden = !titles.length;
    find("#search").hidden = !hasSearch;
    const unlisted = matches > listed.length ? `Search to find the other ${matches - listed.length}.` : "";
    setText(find("#more-classes"), matches ? unlisted : "No class has that in its name.");
  }

  search.addEventListener("input", draw);
  return draw;
}
