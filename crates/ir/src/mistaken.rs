//! Recognises the files that people most often have in place of the one they meant.

use anyhow::{Result, bail, ensure};

pub fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(
        !file.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    );
    Ok(())
}

/// Refuses a pointer to a model, and the weights of a framework.
pub fn refuse_other_formats(file: &[u8]) -> Result<()> {
    refuse_lfs_pointer(file)?;
    let what = match file {
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch checkpoint",
        [0x80, 2..=5, ..] => "a Python pickle, such as a PyTorch checkpoint",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds weights but no graph",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        _ => return Ok(()),
    };
    bail!("it is {what}; export the model to ONNX with `torch.onnx.export` or `optimum-cli export onnx`")
}
