//! CRIU's plugins call back into the program that loads them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if !std::env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static")) {
        println!(
            "cargo::rustc-link-arg-bins=-Wl,--undefined=criu_get_image_dir,--export-dynamic-symbol=criu_get_image_dir"
        );
    }
}
