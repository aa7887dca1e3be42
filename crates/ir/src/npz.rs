//! NumPy `.npz` archives of named arrays, and `.npy` files of one.

use crate::{Element, Feed, Flag, Tensor, f16, mistaken, with_numpy_element, write_atomically};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use ndarray::{ArrayD, ShapeBuilder};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::FileOptions};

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
        let file = File::open(path)?;
        let mut start = vec![];
        (&file).take(64).read_to_end(&mut start)?;
        mistaken::refuse_lfs_pointer(&start)?;
        let mut archive = ZipArchive::new(BufReader::new(file))?;
        let names = archive.file_names().filter_map(npyz::npz::array_name_from_file_name).map(String::from).sorted();
        let mut named =
            |name: &str| read_array(NpyFile::new(archive.by_name(&npyz::npz::file_name_from_array_name(name))?)?);
        names.map(|name| Ok((name.clone(), named(&name).with_context(|| format!("array '{name}'"))?))).collect()
    };
    read_all().with_context(|| format!("cannot read {} as an .npz file", path.display()))
}

pub fn parse_npy(bytes: &[u8]) -> Result<Tensor> {
    read_array(NpyFile::new(bytes)?)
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
    archive: &mut ZipWriter<impl Write + Seek>,
    name: &str,
    tensor: &Tensor,
    values: Vec<T>,
) -> Result<()> {
    let options = FileOptions::default().compression_method(CompressionMethod::Stored);
    let options = options.large_file(size_of_val(&values[..]) >= 1 << 31);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    archive.start_file(npyz::npz::file_name_from_array_name(name), options)?;
    let out = BufWriter::new(archive);
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(out).begin_nd()?;
    writer.extend(values)?;
    Ok(writer.finish()?)
}

/// Types that NumPy lacks are written as wider ones that hold them exactly.
pub fn write(path: &Path, arrays: &[(String, Tensor)]) -> Result<()> {
    write_atomically(path, false, |file| {
        let mut archive = ZipWriter::new(file);
        for (name, tensor) in arrays {
            with_numpy_element!(
                tensor.dtype().for_numpy(),
                |T| encode(&mut archive, name, tensor, tensor.view().converted::<T>()),
                encode(&mut archive, name, tensor, tensor.bytes().iter().map(|&flag| flag != 0).collect())
            )?;
        }
        archive.finish()?;
        Ok(())
    })
}
