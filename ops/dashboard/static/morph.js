// Updates the DOM in place with idiomorph, preserving focus, scroll position, open sections and form input.

import { Idiomorph } from "./vendor/idiomorph/idiomorph.esm.js";

const CLIENT_STATE_ATTRIBUTES = new Set(["open", "aria-busy", "checked"]);

/** Returns whether the user is editing `element` or has changed its value. */
function hasUserInput(element) {
  if (!element.matches("input, textarea")) return false;
  return element.type === "range" || element === document.activeElement || element.value !== element.defaultValue;
}

function shouldUpdateAttribute(name, element) {
  if (name === "value") return !hasUserInput(element);
  return !CLIENT_STATE_ATTRIBUTES.has(name);
}

/** Skips unchanged subtrees, and elements whose content the client loads. */
function shouldMorphNode(oldNode, newNode) {
  return !oldNode.hasAttribute?.("data-client-content") && !oldNode.isEqualNode(newNode);
}

/** Makes `oldElement` match `newElement`. Descendants with the same `id` keep their identity. */
export function morphElement(oldElement, newElement) {
  Idiomorph.morph(oldElement, newElement, {
    callbacks: { beforeAttributeUpdated: shouldUpdateAttribute, beforeNodeMorphed: shouldMorphNode },
  });
}
