//! `SOURCE EXPECTED FOLDER`: copies through GPU memory with cudarc's blocking and stream calls.

use std::error::Error;
use std::fs::{self, File};
use std::path::PathBuf;

use cudarc::cufile::safe::Cufile;
use cudarc::driver::CudaContext;

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [source, expected, folder] = &paths[..] else {
        return Err("usage: with-cudarc SOURCE EXPECTED FOLDER".into());
    };
    let data = fs::read(expected)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let cufile = Cufile::new()?;
    cufile.set_max_direct_io_size(1024)?;
    assert_eq!(cufile.get_properties()?.nvfs.max_direct_io_size, 1024);
    let from = cufile.register(File::open(source)?)?;

    for way in ["blocking", "on_stream"] {
        let mut to = cufile.register(File::create(folder.join(way))?)?;
        let mut buffer = stream.alloc_zeros::<u8>(data.len())?;
        cufile.buf_register(&buffer)?;
        let counts = if way == "blocking" {
            [from.sync_read(0, &mut buffer)?, to.sync_write(0, &buffer)?]
        } else {
            // Only the stream's order keeps the fill, the read and the write apart.
            let read = stream.memcpy_ftod(&from, 0, &mut buffer)?;
            let write = stream.memcpy_dtof(&buffer, &mut to, 0)?;
            [read.synchronize()?, write.synchronize()?]
        };
        assert_eq!(counts, [data.len() as isize; 2]);
        assert!(stream.clone_dtoh(&buffer)? == data);
        cufile.buf_deregister(&buffer)?;
    }
    Ok(())
}
