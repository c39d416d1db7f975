//! Loads a file into GPU memory, and says which routes it took and why.
//!
//!     cargo run --release --example load -- model.safetensors

use std::time::Instant;

use gpudio::Engine;
use gpudio::cuda::Gpu;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: load FILE")?;
    let engine = Engine::from_env()?;
    let file = engine.open(path)?;
    let gpu = Gpu::get(0)?;
    let mut buffer = engine.register_buffer(gpu.alloc(file.size()? as usize)?)?;

    let start = Instant::now();
    let transfer = file.read_at(&mut buffer, 0)?;
    let (bytes, time) = (transfer.bytes, start.elapsed());
    println!("{bytes} bytes to {} in {time:.1?}", gpu.name()?);
    for share in transfer.shares() {
        println!("  {} by {}", share.bytes, share.route);
        if let Some(reason) = share.reason {
            println!("    because {reason}; fix: {}", reason.fix());
        }
    }
    Ok(())
}
