//! Views of rows that lie a fixed stride apart.

use std::{marker::PhantomData, ops::Range};

#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    pub(crate) data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    pub(crate) stride: usize,
}

impl<'a, T> Matrix<'a, T> {
    #[inline]
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Self {
        Self::strided(data, rows, columns, columns)
    }

    /// A stride of 0 repeats one row.
    #[inline]
    pub fn strided(data: &'a [T], rows: usize, columns: usize, stride: usize) -> Self {
        Self { data, rows, columns, stride }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.stride..][..self.columns]
    }

    #[inline]
    pub fn columns(&self, columns: Range<usize>) -> Self {
        Self { data: &self.data[columns.start..], columns: columns.len(), ..*self }
    }

    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { data: &self.data[rows.start * self.stride..], rows: rows.len(), ..*self }
    }
}

/// Unlike a slice, it can be cut into blocks side by side, for threads that share rows.
pub struct MatrixMut<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: it is an exclusive borrow of its elements, like `&mut [T]`.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}
// SAFETY: a shared reference reaches no element, except through the unsafe `share`.
unsafe impl<T: Send> Sync for MatrixMut<'_, T> {}

impl<'a, T> MatrixMut<'a, T> {
    #[inline]
    pub fn new(data: &'a mut [T], rows: usize, columns: usize) -> Self {
        assert!(rows.checked_mul(columns).is_some_and(|size| size <= data.len()));
        Self { start: data.as_mut_ptr(), rows, columns, stride: columns, borrowed: PhantomData }
    }

    /// The rows must not overlap.
    #[inline]
    pub fn strided(data: &'a mut [T], rows: usize, columns: usize, stride: usize) -> Self {
        let end = rows.saturating_sub(1).checked_mul(stride).and_then(|start| start.checked_add(columns));
        assert!(columns <= stride && (rows == 0 || end.is_some_and(|end| end <= data.len())));
        Self { start: data.as_mut_ptr(), rows, columns, stride, borrowed: PhantomData }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row is one of this view's, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.wrapping_add(row * self.stride), self.columns) }
    }

    #[inline]
    pub fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        // SAFETY: the block borrows all of `self`.
        unsafe { self.share(rows, columns) }
    }

    #[inline]
    pub fn rows_mut(&mut self, rows: Range<usize>) -> MatrixMut<'_, T> {
        self.block(rows, 0..self.columns)
    }

    /// The rows for reading. There must be no gaps between them, since those may belong to another block.
    #[inline]
    pub fn as_matrix(&mut self) -> Matrix<'_, T> {
        assert!(self.rows <= 1 || self.stride == self.columns);
        // SAFETY: these are the view's own elements, and it stays borrowed.
        Matrix::new(
            unsafe { std::slice::from_raw_parts(self.start, self.rows * self.columns) },
            self.rows,
            self.columns,
        )
    }

    /// A block that does not keep others from being taken.
    ///
    /// # Safety
    /// Blocks that are alive at the same time must not overlap.
    #[inline]
    pub unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        MatrixMut { start, rows: rows.len(), columns: columns.len(), stride: self.stride, borrowed: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn raw(&mut self) -> (*mut T, usize) {
        (self.start, self.stride)
    }
}
