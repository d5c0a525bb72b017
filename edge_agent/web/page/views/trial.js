/** Lets the person try the model on a new photo, or on rows of their file or the sample. Nothing is stored or sent. */

import { pickRows, shrinkPhoto } from "../../src/index.js";
import { find, imageOf, make, onFiles, setText } from "../dom.js";
import { confidence } from "../format.js";
import { explain } from "../problems.js";

/** @import { Agent, NdArray, TaskSummary } from "../../src/index.js" */
/** @import { Controller } from "../controller.js" */
/** @typedef {Agent["predict"]} Predict */

const ROWS_AT_ONCE = 5;
const VALUES_SHOWN = 8;

/** Put a prediction or a label into words. It may be a name, a number or nested lists of them. @param {unknown} value */
function inWords(value) {
  const values = [value].flat(4);
  const word = (/** @type {unknown} */ each) =>
    typeof each === "number" && !Number.isInteger(each) ? String(Number(each.toPrecision(4))) : String(each);
  if (!values.length) return "none";
  return values.slice(0, VALUES_SHOWN).map(word).join(", ") + (values.length > VALUES_SHOWN ? ", …" : "");
}

/** @param {Node[]} pictures @param {{predicted: unknown, probability?: unknown}} answer @param {string[]} remarks */
function answerItem(pictures, { predicted, probability }, ...remarks) {
  const notes = typeof probability === "number" ? [confidence(probability), ...remarks] : remarks;
  const says = make("span", {}, "It says ", make("b", {}, inWords(predicted)));
  const words = make("div", {}, says, make("span", { class: "faint" }, notes.join(" · ")));
  return make("li", {}, ...pictures, words);
}

/** Draw a row that has the shape of a picture, with one or three channels first. @param {NdArray} rows @param {number} row */
function picturesOf({ shape, data }, row) {
  const [, channels, height, width] = shape;
  if (shape.length !== 4 || ![1, 3].includes(channels)) return [];
  const pixels = height * width;
  const values = Array.from({ length: channels * pixels }, (_, at) => Number(data[row * channels * pixels + at]));
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < pixels; pixel++) {
    for (let colour = 0; colour < 3; colour++) {
      image.data[4 * pixel + colour] = (255 * (values[(colour % channels) * pixels + pixel] - low)) / (high - low);
    }
  }
  const canvas = make("canvas", { width: String(width), height: String(height), "aria-hidden": "true" });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return [canvas];
}

/**
 * Return which model is that of the task that the person last agreed to, if any. The library would prefer an earlier
 * run's final one.
 * @param {Controller} controller
 */
function modelOf({ agent, choices }) {
  if (!agent || !choices.agreed) return null;
  const { model, model_run, latest_run } = agent.status;
  if (model_run === choices.agreed.run) return model;
  return latest_run === choices.agreed.run ? "latest" : null;
}

/** @param {Controller} controller @param {string | null} model */
function hintFor({ hasAgreed }, model) {
  if (!hasAgreed) return "This is the model of the earlier task.";
  return model === "final" ? "This is the finished model." : "The model is still learning.";
}

/** @param {Predict} predict @param {File} file */
async function tryPhoto(predict, file) {
  const { photo, thumbnail } = await shrinkPhoto(file);
  const [answer] = await predict({ photos: [photo] });
  const predicted = Number.isInteger(answer.predicted) ? `Class ${answer.predicted}` : answer.predicted;
  return [answerItem([imageOf(thumbnail, "Your photo")], { ...answer, predicted })];
}

/** @param {Predict} predict @param {TaskSummary} task @param {Blob} npz */
async function tryRows(predict, task, npz) {
  const { rows, inputs, target } = await pickRows(npz, task.arrays, ROWS_AT_ONCE);
  const answers = await predict({ arrays: inputs });
  return answers.map((answer, at) => {
    const label = Number(target.data[at]);
    const hasOneLabel = target.data.length === rows.length;
    const truth = hasOneLabel ? ` is really ${inWords(task.class_names?.[label] ?? label)}` : "";
    const remark = `example ${rows[at] + 1}${truth}`;
    return answerItem(picturesOf(Object.values(inputs)[0], at), answer, remark);
  });
}

/** @param {Controller} controller */
export function showTrial(controller) {
  const { data } = controller;
  const message = find("#trial-message");
  let latest = 0;

  /** Show the answers, unless another trial has begun meanwhile. @param {(predict: Predict) => Promise<Node[]>} trial */
  async function show(trial) {
    const [{ agent }, model] = [controller, modelOf(controller)];
    if (!agent || !model) return;
    const turn = clear("Asking the model…");
    const outcome = await trial((examples) => agent.predict(examples, { model })).catch(explain);
    if (turn !== latest) return;
    clear(typeof outcome === "string" ? outcome : "");
    if (typeof outcome === "string") message.classList.add("problem");
    else find("#answers").append(...outcome);
  }

  /** @param {string} text */
  function clear(text) {
    setText(message, text);
    message.classList.remove("problem");
    find("#answers").replaceChildren();
    return ++latest;
  }

  onFiles(find("#trial-photo"), ([file]) => show((predict) => tryPhoto(predict, file)));
  find("#trial-rows").addEventListener("click", () => {
    const [{ task }, file] = [controller, data.file ?? data.sample];
    if (task && file) show((predict) => tryRows(predict, task, file.npz));
  });

  return () => {
    const { choices, hasAgreed } = controller;
    const takesPhotos = Boolean(choices.agreed?.takes_photos);
    const hasRows = hasAgreed && Boolean(data.file ?? data.sample);
    const model = modelOf(controller);
    find("#trial").hidden = !model || !(takesPhotos || hasRows);
    if (find("#trial").hidden) clear("");
    find("#trial-photo").hidden = !takesPhotos;
    find("#trial-rows").hidden = !hasRows;
    setText(find("#trial-hint"), `${hintFor(controller, model)} It runs on this device, and nothing is sent.`);
  };
}
