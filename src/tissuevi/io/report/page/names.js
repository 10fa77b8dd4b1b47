// The names that the reader types for the domains.

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const nameFields = all("#legend input[type=text]");
const nameOf = (code) => nameFields[code].value.trim() || data.domains[code].name;

// A spreadsheet would run a name that starts like a formula.
const csvCell = (text) => `"${text.replace(/^(?=[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;

function downloadNames() {
  const rows = data.domains.map(({ name }, code) => `${csvCell(name)},${csvCell(nameOf(code))}`);
  const file = new Blob(["\ufeff", ["domain,name", ...rows, ""].join("\n")], { type: "text/csv" });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: "domain_names.csv" }).click();
}

nameFields.forEach((field, code) =>
  field.addEventListener("input", () => {
    for (const place of all(`[data-name="${code}"]`)) place.textContent = nameOf(code);
  }),
);
document.getElementById("download")?.addEventListener("click", downloadNames);
