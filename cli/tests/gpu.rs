//! The command's view of GPUs, on the stand-in for the driver.

#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../../tests/programs/mod.rs"]
mod programs;

use std::process::Command;
use std::sync::LazyLock;

use programs::{Running, local_uris, start};
use serde_json::{Value, json};

static STAND_IN: LazyLock<String> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda-for-the-command");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/gpu/stand-in");
    assert!(Command::new(script).arg(folder).status().unwrap().success());
    std::env::var("LD_LIBRARY_PATH").map_or(folder.into(), |rest| format!("{folder}:{rest}"))
});

fn run(gpus: &str, args: &str) -> Running {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fabricci"));
    start(command.args(args.split_whitespace()).env("LD_LIBRARY_PATH", &*STAND_IN).env("STAND_IN_GPUS", gpus))
}

fn object(program: Running) -> Value {
    serde_json::from_str(&program.succeeds()[0]).unwrap()
}

#[test]
fn info_lists_the_gpus_and_says_how_each_device_takes_their_memory() {
    let info = object(run("2", "info --json"));
    assert_eq!(info["gpus"][1], json!({"kind": "cuda", "ordinal": 1, "name": "Stand-in GPU 1"}));
    for device in info["devices"].as_array().unwrap() {
        let cuda = &device["gpu_memory"]["cuda"];
        assert!(
            cuda["path"] == "staged" || !["sm", "tcp"].contains(&device["transport"].as_str().unwrap()),
            "{device}"
        );
        assert_ne!(cuda["reason"].as_str().unwrap(), "");
    }
    let text = run("2", "info").succeeds().join("\n");
    assert!(
        text.contains("cuda:0  Stand-in GPU 0") && text.contains("cuda memory is staged on sm (sm), since"),
        "{text}"
    );
}

#[test]
fn info_calls_a_path_direct_only_once_the_adapter_has_taken_a_gpus_memory() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-strict-provider");
    let cuda = |profile| {
        let args = [profile, env!("CARGO_BIN_EXE_fabricci"), "info", "--json", "--capability", "hmem"];
        let info = object(start(Command::new(script).args(args).env("LD_LIBRARY_PATH", &*STAND_IN)));
        let is_cxi = |device: &&Value| device["provider"] == "cxi";
        info["devices"].as_array().unwrap().iter().find(is_cxi).unwrap()["gpu_memory"]["cuda"].clone()
    };
    assert_eq!(cuda("cxi-2+hmem")["path"], "direct");
    let failed = cuda("cxi-2+hmem+cuda-failed");
    assert!(failed["path"] == "staged" && failed["reason"].to_string().contains("could not start CUDA"), "{failed}");
}

#[test]
fn without_a_gpu_info_and_perf_say_why() {
    let info = object(run("0", "info --json"));
    let cuda = &info["devices"][0]["gpu_memory"]["cuda"];
    assert_eq!((&info["gpus"], &cuda["path"]), (&json!([]), &json!("none")));
    assert!(cuda["reason"].as_str().unwrap().contains("CUDA_ERROR_NO_DEVICE"), "{cuda}");
    assert!(run("0", "info").succeeds().iter().any(|line| line.contains("cuda: the driver does not start")));
    run("0", "perf write-bw --local --memory cuda").fails_with("CUDA_ERROR_NO_DEVICE");
}

#[test]
fn perf_moves_and_checks_a_gpus_memory() {
    for transport in local_uris().into_iter().map(|uri| uri.split(':').next().unwrap()) {
        for shape in ["write-bw --pages 40 --size 32K --through window", "read-bw --pages 40 --size 4K", "write-lat"] {
            let common = "--local --json --memory cuda --verify --iters 10 --window 2 --wait sleep";
            let row = object(run("1", &format!("perf {shape} {common} --transport {transport}")));
            assert_eq!((&row["memory"], &row["verify"]), (&json!("cuda"), &json!(true)));
        }
    }
}
