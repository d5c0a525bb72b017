/** The browser's side of browser_photos.py. It runs in a worker. */

import { DataLoader } from "/web/src/data/index.js";
import { shrinkPhoto } from "/web/src/data/photos/shrink.js";

const fetched = async (name) => (await fetch(`/photos/${name}`)).blob();

async function timed(work) {
  const start = performance.now();
  return [await work(), (performance.now() - start) / 1000];
}

/** Return the model's input for each named photo, directly and from a stored copy; or the times for `copies` of one. */
export default async function measure({ names, images, copies }) {
  const column = { name: "x", dtype: "uint8", shape: [images.height, images.width, 3] };
  const manifest = { inputs: [column], target: column, images, min_batch: 1 };
  const loader = new DataLoader();
  if (copies) {
    const file = await fetched(names[0]);
    const photos = Array.from({ length: copies }, (_, at) => new Blob([file, String(at)])); // each has its own hash
    const load = () => timed(() => loader.load({ photos }, manifest));
    return [(await load())[1], (await load())[1]];
  }
  const pixelsOf = async (photo) => [...(await loader.load({ photos: [photo] }, manifest)).take([0])[0].data];
  const results = [];
  for (const name of names) {
    const file = await fetched(name);
    const { photo } = await shrinkPhoto(file);
    results.push({ direct: await pixelsOf(file), stored: await pixelsOf(photo), stored_bytes: photo.size });
  }
  return results;
}
