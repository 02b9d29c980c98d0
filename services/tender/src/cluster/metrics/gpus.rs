//! The series of each GPU, which servers and agents export under different names.

use bus_schema::v1::GpuRow;
use tender_runtime::metrics::{Page, Samples};

use super::quantities::{bytes, units};

/// `prefix` begins each name. A GPU comes with its agent's name.
pub fn write<'a>(page: &mut Page, prefix: &str, gpus: impl Iterator<Item = (&'a str, &'a GpuRow)>) {
    let [mut info, mut healthy, mut allocated, mut utilisation, mut used, mut total] =
        <[Samples; 6]>::default();
    for (agent, gpu) in gpus {
        let labels = [("agent", agent), ("uuid", &gpu.uuid)];
        let minor = gpu.minor.to_string();
        info.add(&[labels, [("minor", &minor), ("model", &gpu.model)]].concat(), 1.0);
        healthy.add(&labels, gpu.healthy.into());
        allocated.add(&labels, units(gpu.used) / units(gpu.capacity()));
        gpu.utilisation.inspect(|&percent| utilisation.add(&labels, f64::from(percent) / 100.0));
        gpu.mem_used_mib.inspect(|&mib| used.add(&labels, bytes(mib)));
        gpu.mem_mib.inspect(|&mib| total.add(&labels, bytes(mib)));
    }
    for (name, help, samples) in [
        ("info", "Each GPU's device minor and model", info),
        ("healthy", "Whether the GPU is in service", healthy),
        ("allocated_ratio", "How much of the GPU tasks hold", allocated),
        ("utilisation_ratio", "How much of the last moments the GPU computed", utilisation),
        ("memory_used_bytes", "The GPU's memory that is in use", used),
        ("memory_bytes", "The GPU's memory", total),
    ] {
        page.gauge(&format!("{prefix}_{name}"), help, samples);
    }
}
