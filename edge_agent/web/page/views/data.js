/** Which data is used, the picker for a file, and the question about data from an earlier task. */

import { find, onFiles, setText } from "../dom.js";
import { counted } from "../format.js";
import { attempt, confirmThen } from "./dialogs.js";

/** @import { TaskSummary } from "../../src/index.js" */
/** @import { Controller } from "../controller.js" */
/** @import { OwnData } from "../own_data.js" */

/** @param {OwnData} data @param {TaskSummary} task @param {boolean} hasSample */
function summary({ activity, file, sample, photos, shortfall, classes }, task, hasSample) {
  if (activity) return activity;
  const unused = photos.length ? " Your photos are not used while there is a file." : "";
  if (file) return `${file.name} has ${counted(file.rows, "example")}.${unused}`;
  if (!shortfall) return `${counted(photos.length, "photo")}. That is enough, though more will teach the model more.`;
  if (sample || hasSample) {
    const uses = `It trains on a sample${sample ? ` of ${counted(sample.rows, "example")}` : ""} from the server.`;
    if (!classes.size) return `${uses} You do not need to add anything.`;
    return `${uses} To use your own instead, add ${counted(shortfall, photos.length ? "more photo" : "photo")}.`;
  }
  if (!classes.size) {
    const names = new Intl.ListFormat("en").format(new Set(task.arrays.map(({ name }) => name)));
    return `Choose the file of examples to train on. It needs the arrays ${names}.`;
  }
  if (!photos.length) return `Add at least ${counted(shortfall, "photo")} in all, to as many classes as you can.`;
  return `${counted(photos.length, "photo")} so far. Add at least ${shortfall} more.`;
}

/** @param {OwnData} data */
function drawEarlier(data) {
  const { photos, matching, file } = data.earlier;
  const kept = [photos.length ? counted(photos.length, "photo") : [], file?.name ?? []].flat().join(" and ");
  const usable = [matching.length ? counted(matching.length, "photo") : [], file ? "the file" : []].flat();
  const matches = matching.length ? ` This task has the classes of ${matching.length} of the photos.` : "";
  find("#earlier").hidden = !kept;
  setText(find("#earlier-text"), `Kept from an earlier task with other classes, and not used: ${kept}.${matches}`);
  find("#use-earlier").hidden = !usable.length;
  setText(find("#use-earlier"), `Use ${usable.join(" and ")}`);
}

/** @param {Controller} controller */
export function showData(controller) {
  const { data, membership } = controller;
  onFiles(find("#choose-file"), ([file]) => attempt(() => data.setFile("file", file.name, file)));
  find("#remove-file").addEventListener("click", () => attempt(() => data.removeFile("file")));
  find("#use-earlier").addEventListener("click", () => attempt(() => data.useEarlier()));
  find("#erase-earlier").addEventListener("click", () => {
    const detail = "Photos that you took on this page exist nowhere else.";
    confirmThen({ question: "Erase the earlier task's data?", detail, yes: "Erase" }, () => data.eraseEarlier());
  });

  return () => {
    const { task } = controller;
    find("#data").hidden = !task || task.lacks.length > 0;
    if (!task) return;
    setText(find("#data-count"), summary(data, task, Boolean(membership.offer?.has_sample)));
    setText(find("#choose-file span"), data.file ? "Choose another" : "Choose an .npz file");
    find("#remove-file").hidden = !data.file;
    drawEarlier(data);
  };
}
