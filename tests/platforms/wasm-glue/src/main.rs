//! `wasm-glue MODULE FOLDER` does what `wasm-bindgen --target nodejs` does. It builds much faster
//! than that tool, and the lock file keeps it at the version that the module was compiled with.

use std::env;
use std::error::Error;

use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [module, folder] = arguments.as_slice() else {
        return Err("usage: wasm-glue MODULE FOLDER".into());
    };
    Ok(Bindgen::new().input_path(module).nodejs(true)?.generate(folder)?)
}
