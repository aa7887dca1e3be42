//! NumPy `.npz` archives of named arrays.

use crate::{Element, Feed, Flag, Tensor, f16, with_numpy_element, write_atomically};
use anyhow::{Context, Result, bail};
use ndarray::{ArrayD, ShapeBuilder};
use npyz::npz::{NpzArchive, NpzWriter};
use npyz::zip::{CompressionMethod, write::FileOptions};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use std::io::{BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

fn decode<T: Deserialize + Copy, E: Element>(file: NpyFile<impl Read>, convert: fn(T) -> E) -> Result<Tensor> {
    let shape = file.shape().iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>()?;
    let column_major = file.order() == Order::Fortran;
    let array = ArrayD::from_shape_vec(shape.clone().set_f(column_major), file.data()?.collect::<Result<_, _>>()?)?;
    Ok(Tensor::new(&shape, array.iter().copied().map(convert).collect()))
}

fn read_array(file: NpyFile<impl Read>) -> Result<Tensor> {
    let dtype = file.dtype();
    let npyz::DType::Plain(plain) = &dtype else { bail!("it holds records, not numbers") };
    match (plain.type_char(), plain.size_field()) {
        (TypeChar::Bool, 1) => decode(file, |value: bool| Flag(value.into())),
        (TypeChar::Uint, 1) => decode(file, |value: u8| value),
        (TypeChar::Uint, 2) => decode(file, |value: u16| value),
        (TypeChar::Uint, 4) => decode(file, |value: u32| value),
        (TypeChar::Uint, 8) => decode(file, |value: u64| value),
        (TypeChar::Int, 1) => decode(file, |value: i8| value),
        (TypeChar::Int, 2) => decode(file, |value: i16| value),
        (TypeChar::Int, 4) => decode(file, |value: i32| value),
        (TypeChar::Int, 8) => decode(file, |value: i64| value),
        (TypeChar::Float, 2) => decode(file, |value: f16| value),
        (TypeChar::Float, 4) => decode(file, |value: f32| value),
        (TypeChar::Float, 8) => decode(file, |value: f64| value),
        _ => bail!("its NumPy type {} is not supported", dtype.descr()),
    }
}

pub fn read(path: &Path) -> Result<Feed> {
    let read_all = || -> Result<Feed> {
        let mut archive = NpzArchive::open(path)?;
        let mut names: Vec<String> = archive.array_names().map(String::from).collect();
        names.sort();
        let mut named = |name: &str| read_array(archive.by_name(name)?.context("it is missing")?);
        names
            .into_iter()
            .map(|name| Ok((name.clone(), named(&name).with_context(|| format!("array '{name}'"))?)))
            .collect()
    };
    read_all().with_context(|| format!("cannot read {} as an .npz file", path.display()))
}

/// The `.npz` files in a folder, by name. Hidden files, such as those that macOS leaves, are passed over.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut files = list().with_context(|| format!("cannot list the folder {}", folder.display()))?;
    files.retain(|path| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
    });
    files.sort();
    anyhow::ensure!(!files.is_empty(), "the folder {} holds no .npz files", folder.display());
    Ok(files)
}

fn encode<T: AutoSerialize>(
    archive: &mut NpzWriter<impl Write + Seek>,
    name: &str,
    tensor: &Tensor,
    values: Vec<T>,
) -> Result<()> {
    let options = FileOptions::default().compression_method(CompressionMethod::Stored);
    let options = options.large_file(size_of_val(&values[..]) >= 1 << 31);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    archive.zip_writer().start_file(npyz::npz::file_name_from_array_name(name), options)?;
    let out = BufWriter::new(archive.zip_writer());
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(out).begin_nd()?;
    writer.extend(values)?;
    Ok(writer.finish()?)
}

/// Types that NumPy lacks are written as wider ones that hold them exactly.
pub fn write(path: &Path, arrays: &[(String, Tensor)]) -> Result<()> {
    write_atomically(path, false, |file| {
        let mut archive = NpzWriter::new(file);
        for (name, tensor) in arrays {
            with_numpy_element!(
                tensor.dtype().for_numpy(),
                |T| encode(&mut archive, name, tensor, tensor.view().converted::<T>()),
                encode(&mut archive, name, tensor, tensor.bytes().iter().map(|&flag| flag != 0).collect())
            )?;
        }
        archive.zip_writer().finish()?;
        Ok(())
    })
}
