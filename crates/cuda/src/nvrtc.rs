//! Compiles kernels with NVRTC, and keeps the binaries on disk.

use crate::Kernel;
use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::sys;
use std::ffi::{CString, c_char};
use std::{io::Write, path::PathBuf, sync::LazyLock};

macro_rules! templates {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const TEMPLATES: &[(&str, &str)] = templates!(
    "ampere.cuh" "attention.cu" "blocks.cu" "coding.cuh" "epilogue.cuh" "extent.cu" "fragments.cuh" "hopper.cuh"
    "hopper_attention.cu" "hopper_codes.cu" "hopper_product.cu" "map.cu" "mask.cuh" "numbers.cuh" "operations.cuh"
    "pieces.cuh" "product.cu" "reduce.cu" "rows.cu" "softmax.cuh" "threads.cuh" "visits.cu" "window.cu"
);

const HOW_TO_INSTALL: &str = "Install the CUDA 12 or 13 toolkit, or `pip install nvidia-cuda-nvrtc`, and put the \
                              folder with libnvrtc on LD_LIBRARY_PATH";

/// NVRTC's major and minor version, if it is there. cudarc would panic without it.
pub(crate) fn version() -> Result<[i32; 2]> {
    static VERSION: LazyLock<Option<[i32; 2]>> = LazyLock::new(|| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: loading NVRTC runs only its own initialisers, and it writes through two valid pointers.
        unsafe { sys::is_culib_present().then(|| sys::nvrtcVersion(&mut major, &mut minor)) }.map(|_| [major, minor])
    });
    let [major, minor] = VERSION.with_context(|| format!("NVRTC, CUDA's compiler, was not found. {HOW_TO_INSTALL}"))?;
    ensure!(major >= 12, "NVRTC {major}.{minor} is too old. {HOW_TO_INSTALL}");
    Ok([major, minor])
}

fn cache_file(kernel: &Kernel, architecture: &str) -> Result<Option<PathBuf>> {
    let key = blake3::hash(format!("{:?} {architecture} {} {TEMPLATES:?}", version()?, kernel.source).as_bytes());
    let folder = std::env::var_os("QFUSE_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("qfuse")));
    Ok(folder.map(|folder| folder.join(format!("{}-{}.cubin", kernel.name, &key.to_hex()[..32]))))
}

/// The binary of a kernel for a compute capability such as 90. It needs NVRTC, but no GPU.
pub fn compile(kernel: &Kernel, capability: u32) -> Result<Vec<u8>> {
    let architecture = format!("--gpu-architecture=sm_{capability}{}", if capability == 90 { "a" } else { "" });
    let file = cache_file(kernel, &architecture)?;
    // A binary is followed by its hash, so that a damaged one is compiled again and never reaches the driver.
    if let Some(stored) = file.as_ref().and_then(|file| std::fs::read(file).ok())
        && let Some((binary, hash)) = stored.split_last_chunk()
        && blake3::hash(binary).as_bytes() == hash
    {
        return Ok(binary.to_vec());
    }
    let binary = run(kernel, &architecture).with_context(|| format!("cannot compile the {} kernel", kernel.name))?;
    // Without a writable cache, the next process only starts more slowly.
    if let Some(file) = file.filter(|file| file.parent().is_some_and(|folder| std::fs::create_dir_all(folder).is_ok()))
    {
        let contents = [&binary[..], blake3::hash(&binary).as_bytes()].concat();
        _ = qfuse_ir::write_atomically(&file, false, |file| Ok(file.write_all(&contents)?));
    }
    Ok(binary)
}

fn run(kernel: &Kernel, architecture: &str) -> Result<Vec<u8>> {
    let strings = |texts: Vec<&str>| texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
    let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();
    let (names, texts) = TEMPLATES.iter().copied().unzip();
    let (names, texts, source) = (strings(names)?, strings(texts)?, CString::new(&*kernel.source)?);
    let options = strings(vec![architecture, "--std=c++17", "--device-as-default-execution-space"])?;
    let mut program = std::ptr::null_mut();
    type Size = unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult;
    type Fill = unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult;
    // SAFETY: the strings outlive the program, each list has the length that is passed with it, and each buffer has
    // the size that NVRTC asks for.
    unsafe {
        let (count, texts, names) = (names.len() as i32, pointers(&texts), pointers(&names));
        sys::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            c"kernel".as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        )
        .result()?;
        let status = sys::nvrtcCompileProgram(program, options.len() as i32, pointers(&options).as_ptr()).result();
        let fetch = |size: Size, fill: Fill| -> Result<Vec<u8>> {
            let mut length = 0;
            size(program, &mut length).result()?;
            let mut bytes = vec![0u8; length];
            fill(program, bytes.as_mut_ptr().cast()).result()?;
            Ok(bytes)
        };
        let log = fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
        let binary = status.is_ok().then(|| fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN));
        sys::nvrtcDestroyProgram(&mut program).result()?;
        let log = String::from_utf8_lossy(&log?).trim_end_matches('\0').trim().to_string();
        match binary {
            Some(binary) => binary,
            None if log.contains("nvrtc-builtins") => bail!("NVRTC did not find its builtins. {HOW_TO_INSTALL}"),
            None => bail!("{log}"),
        }
    }
}
