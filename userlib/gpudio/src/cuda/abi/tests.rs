//! Has a C++ compiler check our constants, layouts and prototypes against NVIDIA's `cuda.h`.

use std::fmt::Write as _;
use std::io::Write as _;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;
use crate::cuda::driver::ARGUMENT_SIZES;

const FATAL_NAMES: &str = "DEINITIALIZED ECC_UNCORRECTABLE NVLINK_UNCORRECTABLE CONTAINED \
    ILLEGAL_ADDRESS LAUNCH_TIMEOUT CONTEXT_IS_DESTROYED ASSERT HARDWARE_STACK_ERROR \
    ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED \
    TENSOR_MEMORY_LEAK MPS_CLIENT_TERMINATED EXTERNAL_DEVICE";

const PREAMBLE: &str = "
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cstddef>
#include <initializer_list>

template <class... Argument>
constexpr bool takes(CUresult (*)(Argument...), std::initializer_list<size_t> sizes) {
    auto size = sizes.begin();
    return sizeof...(Argument) == sizes.size() && ((sizeof(Argument) == *size++) && ...);
}
";

/// One C++ expression for each constant in `mod.rs`, which is read as text so that none is missed.
fn constants() -> Vec<String> {
    let (mut prefix, mut claims) = ("", Vec::new());
    for line in include_str!("mod.rs").lines() {
        if let Some((_, rest)) = line.split_once("their prefix `") {
            prefix = rest.trim_end_matches("`.");
        } else if line == "}" {
            prefix = "";
        } else if let Some(constant) = line.trim().strip_prefix("pub const ") {
            let (name, rest) = constant.split_once(':').unwrap();
            let value = rest.rsplit_once("= ").unwrap().1.trim_end_matches(';');
            claims.extend((name != "FATAL").then(|| format!("{prefix}{name} == {value}")));
        }
    }
    let names: Vec<_> = FATAL_NAMES.split_whitespace().collect();
    assert_eq!(names.len(), status::FATAL.len());
    let fatal = names.iter().zip(status::FATAL);
    claims.extend(fatal.map(|(name, value)| format!("CUDA_ERROR_{name} == {value}")));
    claims
}

fn layouts() -> Vec<String> {
    macro_rules! layout {
        ($type:ident: $($ours:ident = $theirs:literal),*) => {
            vec![
                format!("sizeof({}) == {}", stringify!($type), size_of::<$type>()),
                $(format!(
                    "offsetof({}, {}) == {}", stringify!($type), $theirs, offset_of!($type, $ours)
                ),)*
            ]
        };
    }
    [
        layout!(CUmemLocation: kind = "type", id = "id"),
        layout!(CUmemAccessDesc: location = "location", flags = "flags"),
        layout!(CUmemcpyAttributes:
            source_order = "srcAccessOrder", hints = "srcLocHint", flags = "flags"),
        layout!(CUmemAllocationProp:
            kind = "type", handle_types = "requestedHandleTypes", location = "location",
            windows_metadata = "win32HandleMetaData", compression = "allocFlags.compressionType",
            rdma_capable = "allocFlags.gpuDirectRDMACapable"),
    ]
    .concat()
}

fn prototypes() -> impl Iterator<Item = String> {
    ARGUMENT_SIZES.iter().map(|(name, sizes)| {
        let function = match *name {
            // The header maps this name to a later symbol, which has one argument fewer.
            "cuMemcpyBatchAsync" => "PFN_cuMemcpyBatchAsync_v12080()",
            name => name,
        };
        let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
        format!("takes({function}, {{{}}})", sizes.join(", "))
    })
}

#[test]
#[ignore = "needs cuda.h in $CUDA_INCLUDE; `make test-engine` runs it"]
fn the_bindings_agree_with_cuda_h() {
    let mut source = PREAMBLE.to_owned();
    let claims: Vec<_> = (constants().into_iter().chain(layouts()).chain(prototypes())).collect();
    assert!(claims.len() > 100, "only {} claims", claims.len());
    for claim in claims {
        writeln!(source, "static_assert({claim});").unwrap();
    }
    let include = std::env::var("CUDA_INCLUDE").expect("CUDA_INCLUDE names the folder of cuda.h");
    let mut compiler = Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-isystem", &include])
        .args(["-xc++", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let input = compiler.stdin.as_mut().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
