/** Tells the labels that a model learns from apart from those that its loss ignores, such as PyTorch's -100. */

/** @import { Labels } from "../manifest.js" */
/** @import { Values } from "./types.js" */

/** @param {Labels} labels @param {number | bigint} label */
export function isIgnored(labels, label) {
  return Number(label) === labels.ignored || labels.also_ignored.includes(Number(label));
}

/** Return whether the loss uses any of a target's labels. @param {Labels} labels @param {{data: Values}} target */
export function hasLabel(labels, target) {
  return target.data.some((label) => !isIgnored(labels, label));
}
