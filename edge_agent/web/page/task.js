/** What the page works out from a task's summary. */

import { DEFAULT_MIN_ROWS } from "../src/index.js";

/** @import { TaskSummary } from "../src/index.js" */

/**
 * Return the classes that photos can be added to: a distinct title for the person, and a label for the library.
 * A class without a name of its own, such as one of ImageNet's two cranes, goes by its number.
 * @param {TaskSummary} task
 * @returns {Map<string, string | number>}
 */
export function photoClasses(task) {
  if (!task.takes_photos) return new Map();
  const names = task.class_names ?? Array.from({ length: task.labels?.classes ?? 0 }, () => "Class");
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const name of names) counts.set(folded(name), (counts.get(folded(name)) ?? 0) + 1);
  const isDistinct = (/** @type {string} */ name) => folded(name) !== "" && counts.get(folded(name)) === 1;
  /** @type {Map<string, string | number>} */
  const classes = new Map();
  for (const [number, name] of names.entries()) {
    if (isDistinct(name)) classes.set(name, name);
    else classes.set(`${name} ${number}`, number);
  }
  return classes;
}

/** Return a form of a class's name that ignores letter case and outer spaces. @param {string} name */
export function folded(name) {
  return name.normalize("NFKC").trim().toLowerCase();
}

/**
 * Return how many photos are likely to leave the row floor for training. Each photo is held out by chance, so this
 * allows for two standard deviations. If it is still too few, the library says so.
 * @param {TaskSummary} task
 */
export function photosNeeded({ holdout }) {
  let count = DEFAULT_MIN_ROWS;
  while (count * (1 - holdout) - 2 * Math.sqrt(count * holdout * (1 - holdout)) < DEFAULT_MIN_ROWS) count++;
  return count;
}

/**
 * Return the task to offer: that of the first of these runs which is served and suits a browser, or else the first task.
 * @param {TaskSummary[]} tasks @param {(string | null | undefined)[]} runs
 * @returns {TaskSummary | undefined}
 */
export function chooseTask(tasks, runs) {
  const wanted = runs.flatMap((run) => tasks.filter((task) => task.run === run && task.lacks.length === 0));
  return wanted[0] ?? tasks[0];
}

/** Return whether agreeing to one task covers the other. @param {TaskSummary} agreed @param {TaskSummary} offered */
export function hasSameTerms(agreed, offered) {
  const terms = (/** @type {TaskSummary} */ task) => JSON.stringify([task.run, task.sends, task.privacy]);
  return terms(agreed) === terms(offered);
}
