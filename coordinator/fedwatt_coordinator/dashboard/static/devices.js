// The list of devices, with search, sorting and paging. The page has every device, so none of these needs the server.
import { deselect, find, isInUse, make, onClick, setPager } from "./dom.js";
import { figure, whole } from "./format.js";
import { patch } from "./patch.js";
import { Table } from "./table.js";

const PAGE_DEVICES = 20;
const TEXT_COLUMNS = ["state", "model", "place", "runtime"];
const WITH_PROBLEMS = ":problems";
/** @type {Map<string, string>} The look of each state. Any other is a reason why a device cannot train. */
const STATE_LOOKS = new Map([
  ["training", "pill good"],
  ["ready", ""],
  ["simulated", ""],
  ["keeper", ""],
  ["aggregator", ""],
  ["lost in mid-session", "pill problem"],
]);

/**
 * Return a key that ignores letter case, and sorts phone-2 before phone-10.
 * @param {string} text
 */
function naturalKey(text) {
  return text.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(20, "0"));
}

export class Devices {
  #section = find("#devices");
  #search = /** @type {HTMLInputElement} */ (find("#search"));
  #filter = /** @type {HTMLSelectElement} */ (find("#filter"));
  #table = new Table();
  /** @type {string[]} */
  #names = [];
  /** @type {string[]} The texts that the table's `TEXT_COLUMNS` refer to. */
  #labels = [];
  /** @type {Map<string, string>} The `naturalKey` of each text that has been sorted by. */
  #keys = new Map();
  startedUnixS = 0;
  stateHeading = "state";
  #sort = { column: "co2e_g", isRising: false };
  #skipped = 0;
  /** @type {number[]} The rows that pass the search and the filter, in order. */
  #found = [];

  constructor() {
    this.#search.addEventListener("input", () => this.#startOver());
    this.#filter.addEventListener("change", () => this.#startOver());
    onClick(this.#section, "data-sort", (column) => {
      const isText = column === "name" || TEXT_COLUMNS.includes(column);
      this.#sort = { column, isRising: column === this.#sort.column ? !this.#sort.isRising : isText };
      this.#startOver();
    });
    onClick(this.#section, "data-step", (step) => {
      this.#skipped += Number(step) * PAGE_DEVICES;
      deselect(this.#section);
      this.#show();
    });
  }

  /** @param {Figures} figures */
  update({ devices, names, labels, states, startedUnixS, isServed }) {
    this.#table.apply(devices).forEach((row, index) => {
      this.#names[row] = names[index];
    });
    this.#names.length = this.#table.length;
    this.startedUnixS = startedUnixS;
    this.stateHeading = isServed ? "state" : "last state";
    patch(find('[data-sort="state"]', this.#section), make("button", {}, this.stateHeading));
    Object.assign(this.#labels, labels);
    this.#offerFilters(states);
    // While the reader is on a row, the rows keep their places, and only their figures change.
    const holdsOrder = isInUse(find("tbody", this.#section)) && this.#found.every((row) => row < this.#table.length);
    if (!holdsOrder) this.#query();
    this.#show();
  }

  /**
   * Return all that the table has on a device, or null if it has no such device.
   * @param {string} name
   */
  named(name) {
    const row = this.#names.indexOf(name);
    return row < 0 ? null : this.#device(row);
  }

  /** @param {number} row */
  #device(row) {
    /** @param {string} column */
    const cell = (column) => this.#table.column(column)[row];
    const [state, model, place, runtime] = TEXT_COLUMNS.map((column) => this.#labels[cell(column)]);
    const [sessions, problems] = ["sessions", "problems"].map(cell);
    const [energy_j, co2e_g, wasted_j, wasted_g] = ["energy_j", "co2e_g", "wasted_j", "wasted_g"].map(cell);
    const seenUnixS = Number.isNaN(cell("seen_s")) ? null : this.startedUnixS + cell("seen_s");
    return {
      name: this.#names[row],
      state,
      model,
      place,
      runtime,
      sessions,
      problems,
      energy_j,
      co2e_g,
      wasted_j,
      wasted_g,
      seenUnixS,
    };
  }

  /** @param {Figures["states"]} states */
  #offerFilters(states) {
    const chosen = this.#filter.value;
    const counts = new Map(states);
    if (chosen && chosen !== WITH_PROBLEMS && !counts.has(chosen)) counts.set(chosen, 0);
    /** @type {[value: string, text: string, count: number][]} */
    const filters = [
      ["", "all", this.#table.length],
      [WITH_PROBLEMS, "with problems", this.#table.column("problems").filter(Boolean).length],
    ];
    for (const state of [...counts.keys()].sort()) filters.push([state, state, counts.get(state) ?? 0]);
    const options = filters.map(([value, text, count]) =>
      make("option", { value, "data-key": value }, `${text} (${whole(count)})`),
    );
    patch(this.#filter, make("select", {}, ...options));
  }

  #startOver() {
    this.#skipped = 0;
    deselect(find("tbody", this.#section));
    this.#query();
    this.#show();
  }

  /** Find and order the rows. A device whose name is just what was searched for comes first. */
  #query() {
    const [wanted, filter] = [this.#search.value.trim().toLowerCase(), this.#filter.value];
    const isMatch = this.#labels.map((label) => label.toLowerCase().includes(wanted));
    const texts = TEXT_COLUMNS.map((column) => this.#table.column(column));
    const [states, problems] = [this.#table.column("state"), this.#table.column("problems")];
    /** @type {number[][]} */
    const [exact, others] = [[], []];
    this.#names.forEach((name, row) => {
      if (filter && (filter === WITH_PROBLEMS ? !problems[row] : this.#labels[states[row]] !== filter)) return;
      const lower = name.toLowerCase();
      if (lower === wanted) exact.push(row);
      else if (lower.includes(wanted) || texts.some((column) => isMatch[column[row]])) others.push(row);
    });
    const keys = this.#sortKeys();
    const sign = this.#sort.isRising ? 1 : -1;
    others.sort((a, b) => (keys[a] === keys[b] ? 0 : sign * (keys[a] < keys[b] ? -1 : 1)));
    this.#found = exact.concat(others);
  }

  /** @returns {ArrayLike<string | number>} */
  #sortKeys() {
    const { column } = this.#sort;
    /** @param {string} text */
    const key = (text) => this.#keys.get(text) ?? this.#keys.set(text, naturalKey(text)).get(text) ?? "";
    if (column === "name") return this.#names.map(key);
    const values = this.#table.column(column);
    return TEXT_COLUMNS.includes(column) ? Array.from(values, (label) => key(this.#labels[label])) : values;
  }

  #show() {
    const total = this.#found.length;
    const lastPage = Math.max(Math.ceil(total / PAGE_DEVICES) - 1, 0);
    this.#skipped = Math.min(Math.max(this.#skipped, 0), lastPage * PAGE_DEVICES);
    const rows = this.#found.slice(this.#skipped, this.#skipped + PAGE_DEVICES);
    patch(find("tbody", this.#section), make("tbody", {}, ...rows.map((row) => this.#row(row))));

    const among = total < this.#table.length ? ` that match, among ${whole(this.#table.length)}` : "";
    let count = `Devices ${whole(this.#skipped + 1)} to ${whole(this.#skipped + rows.length)} of ${whole(total)}${among}.`;
    if (!total)
      count = this.#table.length ? `None of the ${whole(this.#table.length)} devices matches.` : "None has checked in.";
    setPager(this.#section, count, this.#skipped > 0, this.#skipped + rows.length < total);
    const direction = this.#sort.isRising ? "ascending" : "descending";
    for (const heading of this.#section.querySelectorAll("th")) {
      heading.ariaSort = find("button", heading).dataset.sort === this.#sort.column ? direction : null;
    }
  }

  /** @param {number} row */
  #row(row) {
    const device = this.#device(row);
    const look = STATE_LOOKS.get(device.state) ?? "pill warning";
    return make(
      "tr",
      { "data-key": device.name },
      make("td", {}, make("button", { type: "button", class: "link", "data-device": device.name }, device.name)),
      make("td", { class: "status" }, make("span", { class: look }, device.state)),
      make("td", { class: "roomy" }, device.model),
      make("td", { class: "roomy" }, device.place),
      make("td", { class: "number roomy" }, whole(device.sessions)),
      make(
        "td",
        { class: "number" },
        make("span", { class: device.problems ? "pill problem" : "" }, whole(device.problems)),
      ),
      make("td", { class: "number roomy" }, figure(device.wasted_g)),
      make("td", { class: "number" }, figure(device.energy_j)),
      make("td", { class: "number" }, figure(device.co2e_g)),
    );
  }
}
