/**
 * Turns the labels of photos into the model's class numbers, by the rules of the Python agent.
 *
 * A label is a class's name, whatever its case and outer spaces, or a class's number: 3, "3" or "3.0", and true or false
 * for a model of two classes. Two rules keep every device's numbering the same:
 *
 * - Where the names themselves look like numbers, as the stars "1" to "5" do, a label is always a name.
 * - Where the bundle has no names, a device's own count only if it has one for every class, in sorted order.
 */

import { sizeOf } from "../arrays.js";
import { misfit, shortened } from "./errors.js";
import { isIgnored } from "./labels.js";

/** @import { Manifest } from "../manifest.js" */

const WHOLE_NUMBER = /^-?\d{1,30}$/;
/** A number as spreadsheets and NumPy write it. Exactly three decimals could be thousands. */
const NUMBER = /^[+-]?\d{1,30}(?:[.,](?!\d{3}$)\d{0,30})?(?:e[+-]\d\d?)?$/;
const TRUTH = ["false", "true"];

/** Return a key that is equal for spellings of one label, such as " Spam" and "spam", or 3, "03" and "3.0".
 * @param {unknown} label */
function labelKey(label) {
  // JavaScript has no case folding. Going through upper case makes "ß" and "ss" equal, and only "ς" is left over.
  const folded = String(label).normalize("NFKC").toLowerCase().toUpperCase().toLowerCase().replaceAll("ς", "σ");
  const spaced = folded.normalize("NFC").trim().split(/\s+/).join(" ");
  const text = /^="(.*)"$/.exec(spaced)?.[1] ?? spaced.replace(/^'/, ""); // how spreadsheets keep a cell as text
  const number = NUMBER.test(text) ? Number(text.replace(",", ".")) : Number.NaN;
  return Number.isSafeInteger(number) ? String(number) : text;
}

/** Return the number of the model's classes, or null if it predicts a quantity. @param {Manifest} manifest */
export function classCount({ class_names, labels, target }) {
  const width = sizeOf(target.shape);
  if (class_names.length) return class_names.length;
  if (labels && (width === 1 || labels.axis)) return labels.classes;
  return width > 1 ? width : null; // one target for each class: one-hot, or several labels a row
}

/** Order texts by code point as Python does, and not by UTF-16 unit. @param {string} first @param {string} second */
function byCodePoint(first, second) {
  let at = 0;
  while (at < first.length && first[at] === second[at]) at++;
  return (first.codePointAt(at) ?? -1) - (second.codePointAt(at) ?? -1);
}

/** Read a label's key as a class's number, or return null. A number that the loss ignores stays as it is.
 * @param {string} key @param {Manifest} manifest @param {number} count @param {boolean} takesNumbers */
function asNumber(key, { labels }, count, takesNumbers) {
  if (TRUTH.includes(key)) return count === 2 && takesNumbers ? TRUTH.indexOf(key) : null;
  if (!WHOLE_NUMBER.test(key)) return null;
  const number = Number(key);
  if (number >= 0 && number < count) return takesNumbers ? number : null;
  return labels && isIgnored(labels, number) ? number : null;
}

/** Return the data's own names in sorted order, if it has any. Throw unless any other device would get the same.
 * @param {string[]} keys @param {number} count */
function namesInData(keys, count) {
  const names = [...new Set(keys)].sort(byCodePoint);
  const isNumber = (/** @type {string} */ name) => WHOLE_NUMBER.test(name) || (count === 2 && TRUTH.includes(name));
  if (names.every(isNumber)) return [];
  const listing = shortened(names.join(", "));
  const fix = `Number them from 0 to ${count - 1}, or have the model exported with --classes`;
  if (names.some(isNumber)) throw misfit(`its labels mix numbers and names (${listing})`, fix);
  if (names.length !== count) {
    throw misfit(`it names ${names.length} classes (${listing}), while the model has ${count} without names`, fix);
  }
  return names;
}

/** Return the class that each label stands for, or throw `DataError`.
 * @param {readonly unknown[]} labels @param {Manifest} manifest */
export function classNumbers(labels, manifest) {
  const count = classCount(manifest);
  if (count === null) throw misfit("its labels are classes, but the model is no classifier", "Use an .npz file");
  const keys = labels.map(labelKey);
  const names = manifest.class_names.length ? manifest.class_names : namesInData(keys, count);
  /** @type {Map<string, number[]>} */
  const byName = new Map();
  for (const [number, key] of names.map(labelKey).entries()) byName.set(key, [...(byName.get(key) ?? []), number]);
  // With the stars "1" to "5", a 0 must be refused: it shows that the data's 3 may not mean three stars.
  const takesNumbers = ![...byName].some(([key, [first]]) => /^\d+$/.test(key) && +key !== first && +key <= count);

  return keys.map((key, at) => {
    const [found, label] = [byName.get(key) ?? [], `"${shortened(String(labels[at]), 40)}"`];
    if (found.length > 1) {
      throw misfit(`${found.length} classes are called ${label}`, `Give the number, such as ${found[0]}`);
    }
    const number = found[0] ?? asNumber(key, manifest, count, takesNumbers);
    if (number !== null) return number;
    const range = `from 0 to ${count - 1}`;
    if (!names.length)
      throw misfit(`it has the label ${label}, but the model has ${count} classes`, `Number them ${range}`);
    const cause = `the label ${label} is none of the classes ${shortened(names.join(", "), 300)}`;
    throw misfit(cause, takesNumbers ? `Use those names, or numbers ${range}` : "Use those names");
  });
}
