use crate::{assert_close, floats, on_every_isa};
use bytemuck::{cast_slice, cast_slice_mut};
use itertools::{Itertools, iproduct};
use qfuse_kernels::gemm::{
    Cell, Epilogue, Folding, Layout, Left, Nibbles, Packed, centred_sum, multiply, multiply_folded,
};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut};

const COLUMNS: [usize; 7] = [1, 9, 16, 33, 48, 64, 115];

#[test]
fn float_products_with_an_epilogue() {
    on_every_isa(|isa, random| {
        for (rows, depth, columns) in iproduct!((1..=9).chain([13, 17, 20]), [0, 1, 5, 800], COLUMNS) {
            let [a, b, bias, row_scales] =
                [rows * depth, depth * columns, columns, rows].map(|size| floats(random, size));
            let layout = Layout::new(isa, Cell::Float, depth, columns);
            let (mut cells, mut out) = (vec![u32::MAX; layout.cells()], vec![f32::NAN; rows * columns]);
            layout.pack_floats(isa, Matrix::new(&b, depth, columns), &mut cells);
            let epilogue = Epilogue { bias: Some(&bias), row_scales: Some(&row_scales), ..Epilogue::default() };
            let (left, packed) = (Left::Floats(Matrix::new(&a, rows, depth)), Packed { layout, cells: &cells });
            multiply(isa, left, packed, 0..columns, &epilogue, MatrixMut::new(&mut out, rows, columns));
            let wanted = iproduct!(0..rows, 0..columns).map(|(r, c)| {
                let sum: f64 = (0..depth).map(|k| f64::from(a[r * depth + k]) * f64::from(b[k * columns + c])).sum();
                sum * f64::from(row_scales[r]) + f64::from(bias[c])
            });
            assert_close(&out, &wanted.collect_vec(), 3e-4, (isa, rows, depth, columns));
        }
    });
}

#[test]
fn folded_rows_give_what_their_copies_do() {
    on_every_isa(|isa, random| {
        let shapes = iproduct!([Cell::Float, Cell::Bytes], [1, 3], [1, 7, 19], [1, 3], [1, 6, 300, 801]);
        for (cell, lines, line_rows, runs, run_cells) in shapes {
            let (rows, run, columns) = (lines * line_rows, 4 * run_cells, 50);
            let (run_stride, depth) = (run + 8 * line_rows, runs * run_cells * cell as usize);
            let folding = Folding { line_rows, line_stride: runs * run_stride + 4, runs, run_stride };
            let mut image = floats(random, lines * folding.line_stride / 4);
            if cell == Cell::Bytes && random.bool() {
                // Mostly small, as after a ReLU.
                let codes = cast_slice_mut::<f32, u8>(&mut image).iter_mut();
                codes.filter(|_| random.usize(..30) > 0).for_each(|code| *code /= 2);
            }
            let starts = iproduct!(0..lines, 0..line_rows, 0..runs)
                .map(|(line, row, run)| (line * folding.line_stride + 8 * row + run * run_stride) / 4);
            let copy = starts.flat_map(|start| &image[start..][..run_cells]).copied().collect_vec();
            let (layout, weights) = (Layout::new(isa, cell, depth, columns), floats(random, depth * columns));
            let mut cells = vec![0; layout.cells()];
            match cell {
                Cell::Float => layout.pack_floats(isa, Matrix::new(&weights, depth, columns), &mut cells),
                _ => layout.pack_codes(isa, Matrix::new(cast_slice(&weights), depth, columns), true, &mut cells),
            }
            let product = |words: &[f32], stride: usize, folding: Option<Folding>| {
                let left = match cell {
                    Cell::Float => Left::Floats(Matrix::strided(words, rows, depth, stride / 4)),
                    _ => Left::Codes(Matrix::strided(cast_slice(words), rows, depth, stride)),
                };
                let (mut out, packed) = (vec![f32::NAN; rows * columns], Packed { layout, cells: &cells });
                let matrix = MatrixMut::new(&mut out, rows, columns);
                multiply_folded(isa, (left, folding), packed, 0..columns, &Epilogue::default(), matrix);
                out
            };
            assert!(product(&image, 8, Some(folding)) == product(&copy, runs * run, None), "{isa} {folding:?}");
        }
    });
}

/// Checks the exact sums, and the scaled ones, of codes that `code` draws. For a row's codes it gets their zero point.
fn check_integers(isa: Isa, [rows, depth, columns]: [usize; 3], signed: bool, mut code: impl FnMut(Option<u8>) -> u8) {
    let stride = depth.next_multiple_of(4);
    let row_zeros = (0..rows).map(|_| i32::from(code(None))).collect_vec();
    let a = (0..rows * stride).map(|at| code(Some(row_zeros[at / stride] as u8))).collect_vec();
    let b = (0..depth * columns).map(|_| code(None)).collect_vec();
    let column_zeros = (0..columns).map(|_| i32::from(code(None) as i8)).collect_vec();
    let left = Matrix::strided(&a, rows, depth, stride);
    let sums = (0..rows).map(|row| centred_sum(left.row(row), row_zeros[row])).collect_vec();
    let weight = |code: u8| if signed { i32::from(code as i8) } else { i32::from(code) - 128 };
    let wanted = iproduct!(0..rows, 0..columns)
        .map(|(r, c)| {
            (0..depth)
                .map(|k| (i32::from(left.row(r)[k]) - row_zeros[r]) * (weight(b[k * columns + c]) - column_zeros[c]))
                .sum()
        })
        .collect::<Vec<i32>>();

    let layout = Layout::new(isa, Cell::Bytes, depth, columns);
    let mut cells = vec![u32::MAX; layout.cells()];
    layout.pack_codes(isa, Matrix::new(&b, depth, columns), signed, &mut cells);
    let run = |epilogue: Epilogue| {
        let mut out = vec![if epilogue.accumulate { 7.0 } else { f32::NAN }; rows * columns];
        let epilogue = Epilogue { row_zeros: Some(&row_zeros), column_zeros: Some((&column_zeros, &sums)), ..epilogue };
        // In two blocks of columns where there is room, as threads would.
        for block in [0..columns.min(48), columns.min(48)..columns].into_iter().filter(|block| !block.is_empty()) {
            let mut out = MatrixMut::new(&mut out, rows, columns);
            multiply(
                isa,
                Left::Codes(left),
                Packed { layout, cells: &cells },
                block.clone(),
                &epilogue,
                out.block(0..rows, block),
            );
        }
        out
    };
    let exact = run(Epilogue { keep_integers: true, ..Epilogue::default() });
    assert_eq!(exact.iter().map(|bits| bits.to_bits() as i32).collect_vec(), wanted, "{isa} {rows}x{depth}x{columns}");
    let residual = (0..rows * columns).map(|index| index as f32).collect_vec();
    let residual = Some(Matrix::new(&residual, rows, columns));
    let added = run(Epilogue { accumulate: true, residual, relu: true, is_cold: true, ..Epilogue::default() });
    let sum = |(index, &sum): (usize, &i32)| (sum as f32 + 7.0 + index as f32).max(0.0);
    assert_eq!(added, wanted.iter().enumerate().map(sum).collect_vec(), "{isa} {rows}x{depth}x{columns}");
    let scales = (1..=rows.max(columns)).map(|index| index as f32 / 64.0).collect_vec();
    let scaled = run(Epilogue {
        row_scales: Some(&scales),
        column_scales: Some(&scales),
        bias: Some(&scales),
        ..Epilogue::default()
    });
    let scale = |index: usize| f64::from(scales[index]);
    let wanted =
        iproduct!(0..rows, 0..columns).zip(wanted).map(|((r, c), sum)| f64::from(sum) * scale(r) * scale(c) + scale(c));
    assert_close(&scaled, &wanted.collect_vec(), 1e-6, (isa, rows, depth, columns));
}

#[test]
fn integer_products_are_exact() {
    on_every_isa(|isa, random| {
        for (rows, depth, columns, signed) in iproduct!((1..=9).chain([17]), [0, 1, 6, 67], COLUMNS, [false, true]) {
            check_integers(isa, [rows, depth, columns], signed, |_| random.u8(..));
        }
    });
}

#[test]
fn tall_and_deep_integer_products_are_exact() {
    on_every_isa(|isa, random| {
        for size in iproduct!([5, 15, 16, 24, 32, 33, 49, 70], [64, 200, 1100], [16, 41, 80]) {
            check_integers(isa, size.into(), true, |_| random.u8(..));
        }
    });
}

#[test]
fn one_wide_row_is_exact() {
    on_every_isa(|isa, random| {
        for (depth, columns) in iproduct!([15, 16, 70, 300], [240, 256, 257, 500]) {
            check_integers(isa, [1, depth, columns], true, |_| random.u8(..));
        }
    });
}

#[test]
fn extreme_codes_do_not_saturate() {
    on_every_isa(|isa, _| {
        for weight in [127, 128] {
            check_integers(isa, [21, 4096, 20], true, |zero| if zero.is_some() { 255 } else { weight });
        }
    });
}

/// As in real activations. Without a dot product of bytes, such rows take a way of their own.
#[test]
fn codes_that_mostly_lie_near_their_zero_point_are_exact() {
    on_every_isa(|isa, random| {
        for size in iproduct!([2, 3, 5, 8, 19], [3, 22, 64, 301], [48, 97, 115]) {
            let mut spikes = 0;
            check_integers(isa, size.into(), true, |zero| {
                // Spikes come in runs, and meet the weights that saturate first.
                let Some(zero) = zero else { return [0, 127, 128, 255, random.u8(..)][random.usize(..5)] };
                spikes = if random.usize(..60) == 0 { 3 } else { spikes.max(1) - 1 };
                let near = zero.saturating_add_signed([random.i8(-9..9), random.i8(-66..66)][random.usize(..2)]);
                if spikes > 0 { [0, 255][random.usize(..2)] } else { near }
            });
        }
    });
}

#[test]
fn every_pair_of_codes_is_exact_against_the_largest_weights() {
    let (rows, depth, columns) = (256, 64, 48);
    let weights = iproduct!(0..depth, 0..columns).map(|(k, column)| [127, 128][column >> (k % 2) & 1]).collect_vec();
    on_every_isa(|isa, _| {
        let layout = Layout::new(isa, Cell::Bytes, depth, columns);
        let (mut cells, mut out) = (vec![0; layout.cells()], vec![0f32; rows * columns]);
        layout.pack_codes(isa, Matrix::new(&weights, depth, columns), true, &mut cells);
        for (zero, first) in iproduct!([0, 128, 255], 0..=255) {
            let (mut codes, zeros) = (vec![zero; rows * depth], vec![zero.into(); rows]);
            (0..=255).zip(codes.chunks_mut(depth)).for_each(|(second, row)| (row[6], row[7]) = (first, second));
            let epilogue = Epilogue { row_zeros: Some(&zeros), keep_integers: true, ..Epilogue::default() };
            let (left, packed) = (Left::Codes(Matrix::new(&codes, rows, depth)), Packed { layout, cells: &cells });
            multiply(isa, left, packed, 0..columns, &epilogue, MatrixMut::new(&mut out, rows, columns));
            let term = |code: u8, at: usize| (i32::from(code) - zeros[0]) * i32::from(weights[at] as i8);
            let wanted =
                iproduct!(0..=255, 0..columns).map(|(second, at)| term(first, at) + term(second, columns + at));
            assert!(out.iter().map(|bits| bits.to_bits() as i32).eq(wanted), "{isa} {zero} {first}");
        }
    });
}

#[test]
fn nibbles_are_their_codes_times_their_multipliers() {
    on_every_isa(|isa, random| {
        for (rows, depth, columns) in iproduct!([1, 2, 3, 9], [32, 160], COLUMNS) {
            let left = (0..rows * depth).map(|_| random.u8(..)).collect_vec();
            let codes = (0..depth * columns).map(|_| random.i8(-8..8) as u8).collect_vec();
            let multipliers = (0..depth / 32 * columns).map(|_| random.u8(1..=16)).collect_vec();
            let layout = Layout::new(isa, Cell::Bytes, depth, columns);
            let (mut cells, mut out) = (vec![u32::MAX; Nibbles::cells(layout)], vec![f32::NAN; rows * columns]);
            Nibbles::pack(
                isa,
                Matrix::new(&codes, depth, columns),
                Matrix::new(&multipliers, depth / 32, columns),
                &mut cells,
            );
            let (row_zeros, halves) = (Some(&[100; 9][..]), Some(&[0.5; 115][..]));
            let epilogue = Epilogue { row_zeros, row_scales: halves, column_scales: halves, ..Epilogue::default() };
            let (matrix, result) = (Matrix::new(&left, rows, depth), MatrixMut::new(&mut out, rows, columns));
            Nibbles { layout, cells: &cells }.multiply(
                isa,
                matrix,
                0..columns,
                &epilogue,
                result,
                &mut Buffer::default(),
            );
            let weight = |k, c| f64::from(codes[k * columns + c] as i8) * f64::from(multipliers[k / 32 * columns + c]);
            let sum = |(r, c)| (0..depth).map(|k| (f64::from(matrix.row(r)[k]) - 100.0) * weight(k, c) / 4.0).sum();
            assert_close(
                &out,
                &iproduct!(0..rows, 0..columns).map(sum).collect_vec(),
                0.0,
                (isa, rows, depth, columns),
            );
        }
    });
}
