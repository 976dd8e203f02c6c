use std::env;

fn main() {
    println!("cargo::rerun-if-changed=cortex-m.ld");
    if env::var("CARGO_CFG_TARGET_ARCH").unwrap() == "arm" {
        println!("cargo::rustc-link-arg=-T{}/cortex-m.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
