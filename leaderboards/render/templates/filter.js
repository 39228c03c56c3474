// Finds the rows that the filter's text means. Each row lists the words that are true of it, as [word, setting].

// Returns the number that text such as 0.10 or 8/255 stands for, or NaN.
function numberIn(text) {
  const [numerator, denominator = 1] = text.split("/");
  return numerator ? numerator / denominator : NaN;
}

// Returns the ways in which a typed word may fit a row's word, from the strictest on.
// A whole word comes first, so that "at" leaves out FAT. The others help while a word is still being typed.
function testsFor(typed) {
  const [key, value] = typed.split(/=(.*)/);
  if (value !== undefined) {
    const sameNumber = (word) => word.startsWith(`${key}=`) && numberIn(word.slice(key.length + 1)) === numberIn(value);
    return [(word) => word === typed || sameNumber(word), (word) => !value && word.startsWith(typed)];
  }
  return [
    (word) => word === typed,
    (word) => word.endsWith(`=${typed}`),
    (word) => word.startsWith(typed) && !word.includes("="),
    (word) => typed.length > 2 && word.includes(typed),
  ];
}

// Returns the rows that one word fits, and the setting that it is about.
function lookUp(typed, rows) {
  for (const fits of testsFor(typed)) {
    const found = rows.filter((row) => row.words.some(([word]) => fits(word)));
    const settings = found.flatMap((row) => row.words.filter(([word]) => fits(word)).map(([, setting]) => setting));
    if (found.length) return { found, setting: settings.find((setting) => setting !== "name") ?? "name" };
  }
  return { found: [], setting: typed };
}

// A row must fit every setting that the words are about. Several words about one setting, such as two methods, are alternatives.
function rowsFitting(phrase, rows) {
  const bySetting = new Map();
  for (const typed of phrase.replace(/\s*=\s*/g, "=").match(/[^\s+()]+/g) ?? []) {
    const whole = typed.replace(/^--|^,|,$/g, "");
    const isOneWord = rows.some((row) => row.words.some(([word]) => word === whole)); // A value may hold commas.
    for (const word of isOneWord ? [whole] : whole.split(",").filter(Boolean)) {
      const { found, setting } = lookUp(word, rows);
      bySetting.set(setting, [...(bySetting.get(setting) ?? []), ...found]);
    }
  }
  return rows.filter((row) => [...bySetting.values()].every((found) => found.includes(row)));
}

// The word "or" separates whole phrases, as in "at engm or trades msgd".
function filteredRows(text, rows) {
  const phrases = text.toLowerCase().split(/\sor(?:\s|$)/).filter((phrase) => phrase.trim());
  return phrases.length ? phrases.flatMap((phrase) => rowsFitting(phrase, rows)) : rows;
}
