/**
 * The data that this browser trains on: a file if the person chose one, or else their photos once there are enough,
 * or else the server's sample.
 *
 * Each photo and file is stored with its purpose, a hash of what the task of that time asked for. A later task with
 * other classes neither uses nor erases it until the person says which.
 */

import { checkNpz, DEFAULT_MIN_ROWS, shrinkPhoto } from "../src/index.js";
import { counted } from "./format.js";
import { explain } from "./problems.js";
import { folded, photoClasses, photosNeeded } from "./task.js";

/** @import { Examples, TaskSummary } from "../src/index.js" */
/** @import { DataFile, Photo, Store } from "./store.js" */

/** @param {Blob} blob */
async function hashOf(blob) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await blob.arrayBuffer()));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Return a photo's key in the store. It includes the purpose, so that two tasks can each have the same photo.
 * @param {string} purpose @param {string} hash */
function keyOf(purpose, hash) {
  return `${purpose} ${hash}`;
}

/** Sends "change" when there is something new to show, and "examples" when an edit has ended. */
export class OwnData extends EventTarget {
  #store;
  /** @type {Photo[]} */
  #photos = [];
  /** @type {DataFile[]} */
  #files = [];
  /** @type {TaskSummary | null} */
  #task = null;
  #purposes = { photos: "", file: "" };
  /** @type {Promise<unknown>} */
  #edits = Promise.resolve();

  /** @type {Map<string, string | number>} */
  classes = new Map();
  /** What is being done, such as "Adding photo 3 of 20…", or nothing. */
  activity = "";

  /** @param {Store} store */
  constructor(store) {
    super();
    this.#store = store;
  }

  async load() {
    this.#photos = (await this.#store.all("photos")).sort((first, second) => first.addedMs - second.addedMs);
    this.#files = await this.#store.all("files");
  }

  /** @param {TaskSummary} task */
  async setTask(task) {
    const classes = photoClasses(task);
    const photos = await hashOf(new Blob([JSON.stringify([...classes.keys()].sort())]));
    const file = await hashOf(new Blob([JSON.stringify([task.class_names, task.arrays, task.labels])]));
    [this.#task, this.classes, this.#purposes] = [task, classes, { photos, file }];
  }

  get photos() {
    return this.#photos.filter(({ purpose }) => purpose === this.#purposes.photos);
  }

  get file() {
    return this.#files.find(({ id, purpose }) => id === "file" && purpose === this.#purposes.file);
  }

  get sample() {
    return this.#files.find(({ id, purpose }) => id === "sample" && purpose === this.#purposes.file);
  }

  /** What was added for a task with other classes. `matching` has the photos whose class this task has too. */
  get earlier() {
    const photos = this.#photos.filter(({ purpose }) => purpose !== this.#purposes.photos);
    const titles = new Map([...this.classes.keys()].map((title) => [folded(title), title]));
    const matching = photos.flatMap((photo) => {
      const title = titles.get(folded(photo.title));
      return title === undefined ? [] : [{ ...photo, title }];
    });
    return { photos, matching, file: this.file ? undefined : this.#files.find(({ id }) => id === "file") };
  }

  get isEmpty() {
    return this.#photos.length + this.#files.length === 0;
  }

  /** How many more photos are needed. */
  get shortfall() {
    return this.#task ? Math.max(0, photosNeeded(this.#task) - this.photos.length) : 0;
  }

  /** @returns {"file" | "photos" | "sample" | null} */
  get source() {
    if (this.file) return "file";
    if (this.#task && this.shortfall === 0) return "photos";
    return this.sample ? "sample" : null;
  }

  /** @returns {Examples} */
  examples() {
    const file = this.source === "photos" ? undefined : (this.file ?? this.sample);
    if (file) return { npz: file.npz };
    const { photos } = this;
    const labels = photos.map(({ title }) => this.classes.get(title) ?? title);
    return { photos: photos.map(({ photo }) => photo), labels };
  }

  /**
   * Add photos to a class. One that cannot be added does not stop the others, but is named in an error at the end.
   * @param {string} title @param {File[]} files
   */
  addPhotos(title, files) {
    const purpose = this.#purposes.photos;
    return this.#edit("", async () => {
      const causes = [];
      for (const [done, file] of files.entries()) {
        this.#report(`Adding photo ${done + 1} of ${files.length}…`);
        try {
          const { photo, thumbnail } = await shrinkPhoto(file);
          const hash = await hashOf(photo);
          // Copies would count towards the row floor without adding to the protection that it gives.
          const twin = this.photos.find((other) => other.hash === hash);
          if (twin) throw new Error(`It is in “${twin.title}” already.`);
          await this.#putPhotos([
            { id: keyOf(purpose, hash), hash, title, purpose, addedMs: Date.now(), photo, thumbnail },
          ]);
        } catch (error) {
          causes.push(`${file.name}: ${explain(error)}`);
        }
      }
      if (causes.length) throw new Error(`Could not add ${counted(causes.length, "photo")}. ${causes[0]}`);
    });
  }

  /** @param {Photo[]} photos */
  removePhotos(photos) {
    return this.#edit("", () => this.#store.remove("photos", photos));
  }

  /** Check a file, and keep it in place of the last. @param {DataFile["id"]} id @param {string} name @param {Blob} npz */
  setFile(id, name, npz) {
    const [task, purpose] = [this.#task, this.#purposes.file];
    return this.#edit(`Reading ${name}…`, async () => {
      if (!task) return;
      const rows = await checkNpz(npz, task.arrays, task.labels);
      if (rows < DEFAULT_MIN_ROWS) {
        throw new Error(`${name} has ${counted(rows, "example")}, and training needs ${DEFAULT_MIN_ROWS}.`);
      }
      // A stored File may only point to the original, which the person is free to delete. So store a copy.
      const copy = await new Response(npz.stream()).blob();
      await this.#store.put("files", [{ id, name, npz: copy, rows, purpose }]);
    });
  }

  /** @param {DataFile["id"]} id */
  removeFile(id) {
    return this.#edit("", () => this.#store.remove("files", [{ id }]));
  }

  async useEarlier() {
    const { matching, file } = this.earlier;
    const purpose = this.#purposes.photos;
    await this.#edit("", async () => {
      await this.#putPhotos(matching.map((photo) => ({ ...photo, id: keyOf(purpose, photo.hash), purpose })));
      await this.#store.remove("photos", matching);
    });
    if (file) await this.setFile("file", file.name, file.npz);
  }

  async eraseEarlier() {
    const { photos, file } = this.earlier;
    await this.removePhotos(photos);
    if (file) await this.removeFile("file");
  }

  /** Erase all that the page has stored, once the edits that are under way have ended. */
  eraseAll() {
    return this.#edit("", () => this.#store.erase());
  }

  /** @param {Photo[]} photos */
  async #putPhotos(photos) {
    await this.#store.put("photos", photos);
    const ids = new Set(photos.map(({ id }) => id));
    this.#photos = [...this.#photos.filter(({ id }) => !ids.has(id)), ...photos];
  }

  /** @param {string} activity */
  #report(activity) {
    this.activity = activity;
    this.dispatchEvent(new Event("change"));
  }

  /** Make an edit after those before it, then read back what is stored. @param {string} activity @param {() => Promise<void>} edit */
  #edit(activity, edit) {
    const done = this.#edits.then(async () => {
      this.#report(activity);
      try {
        await edit();
      } finally {
        await this.load().finally(() => this.#report(""));
        this.dispatchEvent(new Event("examples"));
      }
    });
    this.#edits = done.catch(() => {});
    return done;
  }
}
