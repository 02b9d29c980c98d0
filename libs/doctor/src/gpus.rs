//! Whether GPUs are found, and whether a task could open them.

use tender_host::gpu::nodes::{self, CONTROL_MINOR, NVIDIA_MAJOR};
use tender_host::gpu::{self, Discovery, Gpu, Inventory, Reading};

use super::Check;

const NVML: &str = "NVML";
const NODES: &str = "GPU device nodes";
const CREATE_NODES: &str = "run `nvidia-smi` and `nvidia-modprobe -u -c 0` as root; \
                            in a container, pass the devices in";

pub(super) fn examine() -> Vec<Check> {
    match gpu::discover() {
        Discovery::NoGpus => {
            vec![Check::ok(
                NVML,
                "no NVIDIA library and no GPU device nodes: this is a CPU machine",
            )]
        }
        Discovery::Unusable { cause, remedy } => vec![Check::failure(NVML, cause, remedy)],
        Discovery::Found(inventory) => {
            let mut checks = describe(&inventory);
            checks.push(device_nodes(&inventory.gpus));
            checks
        }
    }
}

fn describe(inventory: &Inventory) -> Vec<Check> {
    let (count, remedy) = (inventory.gpus.len(), gpu::CHECK_THE_DRIVER);
    let mut checks = vec![match inventory.handle.driver_version() {
        Ok(version) => Check::ok(NVML, format!("driver {version}, {count} GPU(s)")),
        Err(error) => Check::warning(NVML, format!("{count} GPU(s), but {error}"), remedy),
    }];
    let readings = inventory.gpus.iter().zip(inventory.read_all());
    checks.extend(readings.map(|(gpu, reading)| judge(gpu, reading)));
    checks.extend(inventory.problems.iter().map(|problem| Check::warning("GPU", problem, remedy)));
    checks
}

fn judge(gpu: &Gpu, reading: Result<Reading, String>) -> Check {
    let Gpu { uuid, index, minor, model, mem_mib, .. } = gpu;
    let memory = mem_mib.map_or("shared memory".into(), |mib| format!("{mib} MiB"));
    let mig = gpu.slice.as_ref().map(|it| format!(" MIG {}", it.profile)).unwrap_or_default();
    let what = format!("{index}: {model}{mig}, {memory}, {}, {uuid}", nodes::path_of(*minor));
    let reading = match reading {
        Ok(reading) => reading,
        Err(cause) => {
            return Check::failure(
                "GPU",
                format!("{what} is not offered: {cause}"),
                gpu::CHECK_THE_DRIVER,
            );
        }
    };
    if let Some(fault) =
        reading.recovery.and_then(|it| it.advice(gpu.whole_uuid())).or(reading.obstacle)
    {
        // A fault's words say both what is wrong and what to do.
        return Check::failure("GPU", format!("{what} is not offered"), fault);
    }
    match reading.uncorrectable_errors {
        Some(count @ 1..) => Check::warning(
            "GPU",
            format!("{what} has had {count} uncorrectable ECC error(s)"),
            "`tender gpus` shows whether it is still offered, and else what to do",
        ),
        _ => Check::ok("GPU", what),
    }
}

fn device_nodes(gpus: &[Gpu]) -> Check {
    let mut wanted: Vec<_> =
        gpus.iter().map(|gpu| (nodes::path_of(gpu.minor), gpu.minor)).collect();
    wanted.push(("/dev/nvidiactl".into(), CONTROL_MINOR));
    let problem = |(path, minor): &(String, u32)| nodes::problem_with(path, NVIDIA_MAJOR, *minor);
    let problems: Vec<_> = wanted.iter().filter_map(problem).collect();
    match problems.is_empty() {
        true => Check::ok(NODES, format!("all {} are present", wanted.len())),
        false => Check::failure(NODES, problems.join("; "), CREATE_NODES),
    }
}
