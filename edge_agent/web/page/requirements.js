// Tells the person if this browser cannot train, or if the page's modules did not arrive.
// This is a classic script in old syntax, so that it runs where the modules do not.

(() => {
  /** A module with one SIMD instruction, which onnxruntime-web needs. */
  const SIMD_MODULE = [
    0, 97, 115, 109, 1, 0, 0, 0, 1, 4, 1, 96, 0, 0, 3, 2, 1, 0, 10, 9, 1, 7, 0, 65, 0, 253, 17, 26, 11,
  ];

  function isRecentEnough() {
    const needed = ["WebAssembly", "Worker", "indexedDB", "DecompressionStream", "OffscreenCanvas"];
    if (!needed.every((name) => name in window) || !("locks" in navigator)) return false;
    if (!("supports" in HTMLScriptElement) || !HTMLScriptElement.supports("importmap")) return false;
    return WebAssembly.validate(new Uint8Array(SIMD_MODULE));
  }

  /** @param {string} text */
  function refuse(text) {
    const notice = document.getElementById("notice-text");
    if (!notice || document.body.dataset.isRefused) return;
    document.body.dataset.isRefused = "true";
    notice.textContent = text;
  }

  if (!window.isSecureContext) {
    refuse("This address is not secure, so the browser cannot train here. Ask for a link that starts with https://.");
  } else if (!isRecentEnough()) {
    refuse(
      "This browser is too old to train, or has WebAssembly switched off. Your link has not been used. " +
        "Open it in a recent Chrome or Firefox, or in Safari 16.4 or later.",
    );
  }
  for (const script of document.querySelectorAll("script[type=module]")) {
    script.addEventListener("error", () => refuse("The page did not load fully. Check the connection, then reload."));
  }
})();
