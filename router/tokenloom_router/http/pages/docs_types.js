// The OpenAPI document's JSON schemas, as lists of fields that unfold.

let schemas = {}; // the document's, by name

const schemaOf = (reference) => schemas[reference.split("/").pop()];

/** Appends a description, in which `backticks` mark code. */
function addProse(parent, tag, text) {
  const element = add(parent, tag);
  for (const [index, piece] of text.split("`").entries()) {
    if (index % 2) add(element, "code", "", piece);
    else element.append(piece);
  }
  return element;
}

/** Appends a section that `fill` draws when it is first opened. Types may contain themselves. */
function addFolded(parent, className, fill) {
  const details = add(parent, "details", className);
  details.addEventListener("toggle", () => fill(add(details, "div")), { once: true });
  return add(details, "summary");
}

/** The schemas directly within this one. */
function partsOf(schema) {
  const lists = [schema.anyOf, schema.oneOf, schema.prefixItems, schema.items, schema.additionalProperties];
  return lists.flat().filter((part) => typeof part === "object");
}

/** This schema and all within it, as far as the next named type. */
function flatten(schema) {
  return [schema, ...partsOf(schema).flatMap(flatten)];
}

/** A schema in one line, such as `string | list[integer]`. */
function kindOf(schema) {
  const choices = schema.anyOf ?? schema.oneOf;
  if (schema.$ref) return schemaOf(schema.$ref).title;
  if (choices) return choices.map(kindOf).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(kindOf).join(", ")}]`;
  if (schema.type === "array") return `list[${kindOf(schema.items ?? {})}]`;
  if (typeof schema.additionalProperties === "object") return `map[${kindOf(schema.additionalProperties)}]`;
  return schema.type ?? "any";
}

/** The bounds of integer types read better as powers of two, and the largest are not exact in JavaScript. */
function formatNumber(value) {
  const power = Math.log2(Math.abs(value));
  if (power >= 31 && Number.isInteger(power)) return `${value < 0 ? "-" : ""}2^${power}`;
  return value.toLocaleString("en", { maximumFractionDigits: 10 });
}

function formatRange(low, high, unit = "") {
  if (low !== undefined && high !== undefined) return `${formatNumber(low)} to ${formatNumber(high)}${unit}`;
  if (low !== undefined) return `${formatNumber(low)} or more${unit}`;
  if (high !== undefined) return `at most ${formatNumber(high)}${unit}`;
  return "";
}

function boundsOf(schema) {
  const bounds = [
    schema.exclusiveMinimum === undefined ? "" : `above ${formatNumber(schema.exclusiveMinimum)}`,
    formatRange(schema.minimum, schema.maximum),
    schema.exclusiveMaximum === undefined ? "" : `below ${formatNumber(schema.exclusiveMaximum)}`,
    formatRange(schema.minLength, schema.maxLength, " characters"),
    schema.prefixItems ? "" : formatRange(schema.minItems, schema.maxItems, " items"),
    formatRange(schema.minProperties, schema.maxProperties, " entries"),
  ];
  return bounds.filter(Boolean).join(", ");
}

function addField(parent, name, schema, isRequired, isRequest) {
  const field = add(parent, "div", "field");
  add(field, "code", "", name);
  add(field, "span", "kind", kindOf(schema));
  addProse(field, "p", schema.description ?? "");

  const facts = new Set();
  if (isRequest && isRequired) facts.add("required");
  if (!isRequest && !isRequired) facts.add("may be absent");
  if (isRequest && (schema.default ?? null) !== null && !flatten(schema).some((part) => part.$ref)) {
    facts.add(`default ${JSON.stringify(schema.default)}`);
  }
  for (const part of flatten(schema)) facts.add(boundsOf(part));
  facts.delete("");
  if (facts.size) add(field, "p", "facts", [...facts].join(" · "));
  addTypes(field, schema, isRequest);
}

function addFields(parent, type, isRequest) {
  if (type.description) addProse(parent, "p", type.description);
  const isRequired = (name) => type.required?.includes(name) ?? false;
  const names = Object.keys(type.properties ?? {}).sort((a, b) => isRequired(b) - isRequired(a) || a.localeCompare(b));
  for (const name of names) addField(parent, name, type.properties[name], isRequired(name), isRequest);

  if (type.additionalProperties === false) {
    add(parent, "p", "facts", "Any other field is refused.");
  } else if (type["x-refused"]) {
    const summary = addFolded(parent, "type", (list) => addRefused(list, type["x-refused"]));
    summary.textContent = "Fields that are refused";
  }
}

function addRefused(parent, neutralValues) {
  const entries = Object.entries(neutralValues).map(([name, values]) => {
    if (!values.length) return `\`${name}\``;
    const harmless = values[0] === false ? "false, 0 or empty" : values.map((one) => JSON.stringify(one)).join(" or ");
    return `\`${name}\` (unless ${harmless})`;
  });
  addProse(parent, "p", `These change the answer elsewhere, and do not work here: ${entries.join(", ")}.`);
}

/** Appends a folded list of fields for each named type in a schema. */
function addTypes(parent, schema, isRequest) {
  const references = new Set(flatten(schema).map((part) => part.$ref).filter(Boolean));
  for (const type of [...references].map(schemaOf)) {
    addFolded(parent, "type", (list) => addFields(list, type, isRequest)).textContent = type.title;
  }
}
