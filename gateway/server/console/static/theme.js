// The button that overrides the system's choice of light or dark.

const ITEM = "a2a-gateway theme";

export function offerThemes(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const preferred = () => (system.matches ? "dark" : "light");
  const other = () => ((localStorage.getItem(ITEM) ?? preferred()) === "dark" ? "light" : "dark");

  function apply() {
    document.documentElement.style.colorScheme = localStorage.getItem(ITEM) ?? "";
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  }

  button.onclick = () => {
    if (other() === preferred()) localStorage.removeItem(ITEM);
    else localStorage.setItem(ITEM, other());
    apply();
  };
  system.onchange = apply;
  apply();
}
