use std::fs;

use serde_json::json;

use super::*;

/// The host's `nvidia-smi`, which needs the host's driver library.
const SMI: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    int main(void) {
        void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
        int (*init)(void) = nvml ? dlsym(nvml, "nvmlInit_v2") : NULL;
        return puts(init && init() == 0 ? "driver loaded" : dlerror()) < 0;
    }"#;

/// With the C library, and asking for every GPU as CUDA's images do.
fn cuda_like(registry: &Registry) -> String {
    let libc = "for file in $(ldd /bin/true | grep -o '/[^ ]*'); do install -D $file .$file; done";
    let settings =
        json!({"Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all", "CUDA_VISIBLE_DEVICES=0,1"]});
    registry.push("cuda", &Image::busybox().layer(libc, "zstd"), settings).0
}

fn build_smi(folder: &std::path::Path) {
    fs::write(folder.join("smi.c"), SMI).unwrap();
    shell(folder, "mkdir bin; cc smi.c -o bin/nvidia-smi");
}

#[test]
fn a_gpu_task_from_a_registry_sees_only_its_gpu_and_loads_the_hosts_driver() {
    if !can_run_images() {
        return;
    }
    let (registry, host) = (Registry::open(), scratch());
    let image = cuda_like(&registry);
    build_smi(host.path());
    let path = format!("{}/bin:{}", host.path().display(), std::env::var("PATH").unwrap());
    let dev = Dev::new().gpus(2).env("PATH", path).option("--cdi-dir", host.path().display());
    let cluster = dev.start();
    // Nodes of its own making are no use to it either, even as root.
    let script = r#"
        echo $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES
        echo /dev/nvidia[0-9]* /dev/nvidiactl*
        for minor in 0 1; do
            (rm -f /dev/n; mknod /dev/n c 195 $minor && true </dev/n) 2>&1 | grep -c 'not permitted'
        done
        nvidia-smi; LD_LIBRARY_PATH= nvidia-smi"#;
    let seen = run_in(&cluster, &image, &["--gpus", "1"], script).success();
    let expected = |uuid: u32, denials: &str| {
        let (uuid, node) = (format!("GPU-stand-in-{uuid}"), 1 - uuid);
        format!(
            "{uuid} {uuid}\n/dev/nvidia{node} /dev/nvidiactl\n{denials}\ndriver loaded\ndriver loaded\n"
        )
    };
    assert!([expected(0, "1\n0"), expected(1, "0\n1")].contains(&seen), "{seen}");

    let plain = run_in(&cluster, &image, &[], script);
    assert_eq!(plain.stdout, "void\n/dev/nvidia[0-9]* /dev/nvidiactl*\n1\n1\n");
    assert_contains(&plain.stderr, "nvidia-smi: not found");
}

#[test]
fn a_cdi_spec_says_which_files_are_the_driver() {
    if !can_run_images() {
        return;
    }
    let (registry, host) = (Registry::open(), scratch());
    let (image, dir) = (cuda_like(&registry), host.path().display());
    build_smi(host.path());
    let library = nvml_stand_in().join("libnvidia-ml.so.1");
    shell(
        host.path(),
        &format!(
            "cp {} libnvidia-ml.so.550; ln -s libnvidia-ml.so.550 libnvidia-ml.so.1",
            library.display()
        ),
    );
    let spec = format!(
        "---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: all
  containerEdits:
    deviceNodes: [{{path: /dev/nvidia0}}, {{path: /dev/nvidia1}}]
containerEdits:
  env: [FROM_CDI=yes]
  mounts:
  - {{hostPath: {dir}/libnvidia-ml.so.550, containerPath: /opt/driver/libnvidia-ml.so.550}}
  - {{hostPath: {dir}/bin/nvidia-smi, containerPath: /usr/bin/nvidia-smi, options: [ro, bind]}}"
    );
    fs::write(host.path().join("nvidia.yaml"), spec).unwrap();
    let cluster = Dev::new().gpus(2).option("--cdi-dir", dir).start();
    let script = "echo $FROM_CDI /opt/driver/*; ls /dev/nvidia[0-9] | wc -l; /usr/bin/nvidia-smi";
    let seen = run_in(&cluster, &image, &["--gpus", "1"], script).success();
    assert_eq!(seen, "yes /opt/driver/libnvidia-ml.so.550\n1\ndriver loaded\n");

    fs::remove_file(host.path().join("libnvidia-ml.so.550")).unwrap();
    let stale = run_in(&cluster, &image, &["--gpus", "1"], "true");
    assert_fails(&stale, "agent_error", "nvidia-ctk cdi generate");
}
