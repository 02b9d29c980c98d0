// Quantities, as the command line words them.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });

export const number = (value) => NUMBER.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const percent = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;

export function size(mib) {
  const [unit, name] = [[2 ** 20, "TiB"], [1024, "GiB"]].find(([unit]) => mib >= unit) ?? [1, "MiB"];
  return `${number(Math.round((10 * mib) / unit) / 10)} ${name}`;
}

/** To two units: `45s`, `3m 20s`, `2d 4h`. */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const from = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(from, from + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => Math.floor(amount) + unit).join(" ") || "0s";
}

export const clock = (ms) => new Date(ms).toLocaleTimeString([], { hourCycle: "h23" });

export const KINDS = {
  gpus: { name: "GPUs", amount: number, describe: (count) => counted(count, "GPU") },
  cpus: { name: "CPUs", amount: number, describe: (count) => counted(count, "CPU") },
  mem_mib: { name: "Memory", amount: size, describe: size },
  disk_mib: { name: "Disk", amount: size, describe: (mib) => `${size(mib)} of disk` },
};

export function resources(amounts) {
  const builtIn = Object.entries(KINDS).filter(([kind]) => amounts[kind] > 0);
  const custom = Object.entries(amounts.custom).map(([name, amount]) => `${number(amount)} ${name}`);
  return [...builtIn.map(([kind, { describe }]) => describe(amounts[kind])), ...custom].join(", ") || "nothing";
}

/** What each task of a job or a want asks for. */
export function needs(asker) {
  const { gpu_mem_mib, mig } = asker;
  return [resources(asker.resources), gpu_mem_mib && `${size(gpu_mem_mib)} of GPU memory`, mig && `MIG ${mig}`].filter(Boolean).join(", ");
}

/** As one would type it into a shell. */
export function commandLine(words) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return words.map(quoted).join(" ");
}
