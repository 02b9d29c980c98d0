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
        echo $CUDA_VISIBLE_DEVICES $TENDER_GPU_UUIDS $NVIDIA_VISIBLE_DEVICES
        echo /dev/nvidia[0-9]* /dev/nvidiactl*
        for minor in 0 1; do
            (rm -f /dev/n; mknod /dev/n c 195 $minor && true </dev/n) 2>&1 | grep -c 'not permitted'
        done
        nvidia-smi; LD_LIBRARY_PATH= nvidia-smi"#;
    let seen = run_in(&cluster, &image, &["--gpus", "1"], script).success();
    let expected = |uuid: u32, denials: &str| {
        let (uuid, node) = (format!("GPU-stand-in-{uuid}"), 1 - uuid);
        format!(
            "0 {uuid} {uuid}\n/dev/nvidia{node} /dev/nvidiactl\n{denials}\ndriver loaded\ndriver loaded\n"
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

/// Enough of a 64-bit library to be taken for one, followed by where it is from.
const LIBRARY: &str = r"library() { printf '\177ELF\002 %s\n' $2 >$1; }";

#[test]
fn an_images_newer_driver_libraries_are_preferred_where_the_gpu_allows_it() {
    if !can_run_images() {
        return;
    }
    let host = scratch();
    shell(host.path(), &format!("{LIBRARY}; library libcuda.so.1 host; library secret secret"));
    let dir = host.path().display();
    let dev = Dev::new().gpus(2).env("NVML_STAND_IN_MODELS", "H100,GeForce");
    let dev = dev.env("LD_LIBRARY_PATH", format!("{}:{dir}", nvml_stand_in().display()));
    let cluster = dev.option("--cdi-dir", &dir).option("--agents", 2).start();
    let with_compat = |version: &str| {
        let script = format!(
            "{LIBRARY}; mkdir -p usr/lib usr/local/cuda-12/compat; cd usr/local
            ln -s /usr/local/cuda-12 cuda; cd cuda-12/compat
            library libcuda.so.{version} image; ln -s libcuda.so.{version} libcuda.so.1
            ln -s {dir}/secret libnvidia-out.so.1; ln -s {}{dir}/secret libnvidia-up.so.1",
            "../".repeat(20)
        );
        Image::busybox().layer(&script, "cat").archive(&cluster.path(version), json!({}))
    };
    let (newer, same) = (with_compat("570.86.10"), with_compat("550.90.07"));
    let look = "cd /usr/local/nvidia/lib64
        cat libcuda.so.1 /usr/lib/libcuda.so.1 libnvidia-out* libnvidia-up* | cut -d' ' -f2";
    for (image, model, from) in
        [(&newer, "H100", "image"), (&same, "H100", "host"), (&newer, "GeForce", "host")]
    {
        let options = ["--gpus", "1", "--constraint", &format!("gpu.model=={model}")];
        assert_eq!(run_in(&cluster, image, &options, look).success(), format!("{from}\n{from}\n"));
    }
}

#[test]
fn a_gpu_task_gets_the_graphics_driver_modeset_and_the_imex_channels() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().gpus(1).option("--agents", 0).start();
    let setup = format!(
        r#"{LIBRARY}; library libEGL_nvidia.so.0 egl; library libGLX_nvidia.so.0 glx
        mkdir -p glvnd/egl_vendor.d vulkan/icd.d OpenCL/vendors /dev/nvidia-caps-imex-channels
        touch glvnd/egl_vendor.d/10_nvidia.json glvnd/egl_vendor.d/50_mesa.json OpenCL/vendors/nvidia.icd
        mkdir far; library far/libGLX_nvidia.so.0 far
        echo '{{"ICD": {{"library_path": "'$PWD'/far/libGLX_nvidia.so.0"}}}}' >vulkan/icd.d/nvidia_icd.json
        export XDG_DATA_DIRS=$PWD LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$PWD
        mknod /dev/nvidia-modeset c 195 254; mknod /dev/nvidia-caps-imex-channels/channel0 c 60 0"#
    );
    let _agent = crate::gpu_health::agent_with_own_dev(&cluster, &setup);
    wait_until("the agent", || !cluster.list(&["agents"]).is_empty());
    let image = Image::busybox().archive(&cluster.path("a.tar"), json!({}));
    let look = r#"cat /usr/local/nvidia/lib64/lib?*_nvidia.so.0 \
            $(grep -o '/[^"]*' /etc/vulkan/icd.d/nvidia_icd.json) | cut -d' ' -f2
        echo /usr/share/glvnd/egl_vendor.d/* /etc/OpenCL/vendors/*"#;
    let seen = run_in(&cluster, &image, &["--gpus", "1", "--workdir", "/"], look).success();
    let listings = "/usr/share/glvnd/egl_vendor.d/10_nvidia.json /etc/OpenCL/vendors/nvidia.icd";
    assert_eq!(seen, format!("egl\nglx\nfar\n{listings}\n"));

    // With no driver, that is what opening an allowed node gives.
    let open = "cat /dev/nvidia-modeset /dev/nvidia-caps-imex-channels/channel0 2>&1 | grep -c 'No such device'";
    assert_eq!(run_in(&cluster, &image, &["--gpus", "1"], open).stdout, "2\n");
    for (gpus, opened) in [("1", "2\n"), ("0", "0\n")] {
        assert_eq!(cluster.run(&["run", "--gpus", gpus, "--", "sh", "-c", open]).stdout, opened);
    }
}

#[test]
fn pyxis_options_run_a_step_or_a_whole_script_in_an_image() {
    if !can_run_images() {
        return;
    }
    let (registry, cluster) = (Registry::open(), Dev::new().gpus(2).start());
    let image = cuda_like(&registry).replacen('/', "#", 1);
    cluster.run(&["slurm", "link", "bin"]).success();
    let script = format!(
        r#"PATH=$PWD/bin:$PATH; mkdir data; echo text >data/file
        pyxis="--container-image={image} --container-mounts=$PWD/data:/in:ro --no-container-mount-home"
        probe='cat /in/file; [ -e /etc/debian_version ] || echo inside; touch /in/not 2>&-; ls /dev/nvidia[0-9] | wc -l'
        salloc -Q -n2 --mem 256M -G2 srun -G1 $pyxis sh -c "$probe" | sort | xargs
        sbatch -QW -o out --mem 256M -G2 $pyxis --wrap "$probe"; xargs <out; ls data"#
    );
    let seen = Output::of(&mut cluster.shell(&script));
    assert_eq!(seen.stdout, "1 1 inside inside text text\ntext inside 2\nfile\n", "{seen:?}");
}
