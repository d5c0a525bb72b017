/**
 * The types of the messages in `docs/protocol.md`, with their JSON field names.
 *
 * A message from the coordinator has been through `messages.js`, so an absent field has its default: null for a field
 * marked `?` in the protocol.
 */

/**
 * Values that messages contain.
 *
 * @typedef {{sha256: string, size_bytes: number}} BlobRef A file, named by its content. The protocol calls it a blob.
 * @typedef {Uint8Array<ArrayBuffer>} Bytes
 * @typedef {"none" | "fp16" | "int8"} Encoding
 * @typedef {{upload: Encoding, download: Encoding, error_feedback: boolean}} Compression
 * @typedef {"completed" | "cancelled" | "timed_out" | "failed" | "dropped" | "died"} Outcome
 * @typedef {{model: string, country: string | null, threads: number, memory_bytes: number, time_zone?: string}} Device
 */

/**
 * @typedef {object} Recipe The local training config.
 * @property {number} batch_size
 * @property {number | null} steps
 * @property {number | null} epochs With neither this nor `steps`, one epoch.
 * @property {number} lr
 * @property {number} momentum
 * @property {number} weight_decay
 * @property {number} proximal_mu
 * @property {number} holdout
 * @property {"sgd" | "adamw"} optimizer
 * @property {number | null} beta1
 * @property {number | null} beta2
 * @property {number | null} eps
 * @property {number | null} clip_norm
 * @property {boolean} flip
 * @property {number} crop
 */

/**
 * @typedef {object} Personalisation
 * @property {number[]} local The positions, among the weights, of the tensors that stay on the device.
 * @property {Recipe | null} fine_tuning
 * @property {boolean} only_if_untrained
 * @property {boolean} uses_data
 */

/**
 * @typedef {object} Mechanism
 * @property {number} noise_multiplier
 * @property {number} versions
 * @property {number} max_participations
 * @property {number} min_separation
 * @property {number[]} theta
 * @property {number[]} omega
 *
 * @typedef {{keepers: string[], min_devices: number, max_devices: number, scale: number, by_examples: boolean}} Masking
 * @typedef {{clip_norm: number | null, mechanism: Mechanism | null, masking: Masking | null}} PrivacyTerms
 */

/**
 * @typedef {object} Score
 * @property {number} count
 * @property {number} correct
 * @property {number | null} loss
 * @property {number | null} cross_entropy
 * @property {boolean} from_parts
 * @property {number[] | null} parts
 * @property {{labels: number[], predicted: number[], correct: number[]} | null} [class_counts]
 * @property {{count: number, absolute: number | null, squared: number | null} | null} [errors]
 */

/**
 * @typedef {object} PersonalScores
 * @property {Score | null} as_received
 * @property {Score | null} with_local
 * @property {Score | null} fine_tuned
 * @property {"diverged" | "worse" | null} undone
 * @property {boolean} [lacks_memory]
 */

/**
 * @typedef {object} Usage
 * @property {number} download_s
 * @property {number} compute_s
 * @property {number} upload_s
 * @property {number} waiting_s
 * @property {number} cpu_s
 * @property {number} screen_s
 * @property {number} download_bytes
 * @property {number} upload_bytes
 * @property {number} examples
 * @property {number} steps
 * @property {number} batched
 * @property {number} stepping_s
 * @property {number | null} loss
 * @property {string} runtime
 * @property {number | null} [prefix_rows]
 */

/**
 * @typedef {object} Assign
 * @property {string} run
 * @property {string} session
 * @property {number} version
 * @property {BlobRef} manifest
 * @property {BlobRef} weights
 * @property {Recipe} recipe
 * @property {number} seed
 * @property {number} lease_s
 * @property {Compression} compression
 * @property {string | null} residual_of
 * @property {boolean} only_scores
 * @property {string | null} instance
 * @property {string[]} transforms
 * @property {("class_counts" | "errors")[]} statistics
 * @property {string | null} final
 * @property {Personalisation | null} personal
 * @property {PrivacyTerms | null} privacy
 * @property {number | null} participations
 * @property {number | null} scale
 * @property {string} dataset
 * @property {string | null} task
 */

/**
 * @typedef {object} Hello
 * @property {Device} device
 * @property {string | null} run
 * @property {string | null} session
 * @property {string} idle
 * @property {string} instance
 * @property {readonly string[]} capabilities
 * @property {string | null} final
 * @property {boolean} is_metered
 * @property {number} serial
 * @property {string[]} [datasets]
 * @property {string[]} [tags]
 */

/**
 * @typedef {object} Offer
 * @property {string} session
 * @property {BlobRef} delta
 * @property {number} [examples]
 * @property {number} [steps]
 * @property {number | null} [loss]
 * @property {number} [rows]
 * @property {number} [stepping_s]
 * @property {Score | null} [score]
 * @property {PersonalScores | null} [personal]
 */

/**
 * @typedef {{run: string, has_census: boolean}} Call
 * @typedef {{instance: string, serial: number, census: string, delay_s: number, refresh_s: number}} Noted
 * @typedef {{name: string}} Census
 * @typedef {{instance: string, retry: string | null}} Probe
 * @typedef {{instance: string, detail: string}} Refusal
 * @typedef {{session: string, verdict: string, detail: string}} Release
 * @typedef {{run: string, session: string, device: Device, usage: Usage, outcome: Outcome, detail: string}} Log
 * @typedef {{session: string, energy_j: number | null, co2e_g: number | null, is_imputed: boolean | null}} Receipt
 * @typedef {{sha256: string, chunks: number[]}} Want
 * @typedef {{sha256: string, index: number, data: Bytes}} Chunk
 */

/**
 * A message with its kind, which ends its topic.
 *
 * @typedef {{kind: "want", body: Want} | {kind: "chunk", body: Chunk}} TransferMessage
 * @typedef {TransferMessage
 *   | {kind: "call", body: Call}
 *   | {kind: "noted", body: Noted}
 *   | {kind: "census", body: Census}
 *   | {kind: "probe", body: Probe}
 *   | {kind: "refusal", body: Refusal}
 *   | {kind: "assign", body: Assign}
 *   | {kind: "release", body: Release}
 *   | {kind: "receipt", body: Receipt}} DownMessage
 * @typedef {TransferMessage
 *   | {kind: "hello", body: Hello}
 *   | {kind: "bye", body: Record<string, never>}
 *   | {kind: "offer", body: Offer}
 *   | {kind: "log", body: Log}} UpMessage
 */

export {};
